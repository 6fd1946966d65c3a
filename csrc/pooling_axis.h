// Pooling weights along one axis. PrRoIPool and RoIAlign both separate by axis: a bin's output is
// sum_ji v_j u_i F[j, i], and the two differ only in how u and v are found.
#pragma once

#include <torch/headeronly/macros/Macros.h>

#include <cmath>

namespace iou_d2 {

// The sampling ratio that selects PrRoIPool's exact integral. Others are RoIAlign's.
constexpr int kExact = -1;

// The cells [begin, end) of a feature map's axis.
struct Span {
  int begin = 0, end = 0;
  C10_HOST_DEVICE bool meets(Span other) const { return begin < other.end && other.begin < end; }
  C10_HOST_DEVICE int size() const { return end - begin; }
};

C10_HOST_DEVICE inline Span join(Span a, Span b) {
  if (a.size() <= 0 || b.size() <= 0) return a.size() > 0 ? a : b;
  return {a.begin < b.begin ? a.begin : b.begin, a.end > b.end ? a.end : b.end};
}

// Derivatives of a weight by the box's low and high edge, in image coordinates.
template <class Real>
struct Slopes {
  Real low, high;
};

// One side of a box, cut into bins over `cells` cells. Cell i sits at coordinate i.
class Axis {
  using Real = double;  // slopes divide a difference by the width of a bin, however thin

 public:
  template <class Coord>
  C10_HOST_DEVICE Axis(Coord low, Coord high, double scale, int bins, int cells, int sampling_ratio,
                       bool aligned)
      : scale_(scale), bins_(bins), cells_(cells) {
    const Coord shift = aligned ? 0.5 : 0;
    if (sampling_ratio == kExact) {
      start_ = low * scale_ - shift;
      bin_size_ = (Real(high) - low) * scale_ / bins;
      samples_ = kExact;
      valid_ = bin_size_ > 0;
    } else {
      // Rounded in the coordinates' own type, or the sample count could differ from RoIAlign's.
      const Coord start = low * Coord(scale) - shift;
      Coord size = (high * Coord(scale) - shift) - start;
      if (!aligned && size < 1) size = 1;
      start_ = start;
      bin_size_ = size / bins;
      samples_ = sampling_ratio > 0 ? sampling_ratio : std::ceil(bin_size_);
      valid_ = size >= 0 && samples_ > 0;
    }
    valid_ = valid_ && std::isfinite(start_) && std::isfinite(edge(bins));
  }

  // The cells that can have weight in a bin. Never more than the map, however large the box.
  C10_HOST_DEVICE Span span(int bin) const {
    if (!valid_) return {};
    const Real low = edge(bin), high = edge(bin + 1);
    if (high < -1 || low > cells_) return {};
    return {int(clamp(std::floor(low), 0, larger(cells_ - 1, 0))),
            int(clamp(larger(std::ceil(high), 0) + 1, 0, cells_))};
  }

  C10_HOST_DEVICE Real weight(int bin, int cell) const {
    return samples_ == kExact ? tent_mean(edge(bin) - cell, edge(bin + 1) - cell)
                              : sampled_weight(bin, cell);
  }

  // Only the exact integral has these.
  C10_HOST_DEVICE Slopes<Real> slopes(int bin, int cell) const {
    const Real low = edge(bin) - cell, high = edge(bin + 1) - cell;
    if (!(high > low)) return {0, 0};
    const Real mean = tent_mean(low, high);
    const Real by_low = (mean - tent(low)) / (high - low) * scale_;
    const Real by_high = (tent(high) - mean) / (high - low) * scale_;
    const Real from_high = (by_low * bin + by_high * (bin + 1)) / bins_;
    return {by_low + by_high - from_high, from_high};
  }

 private:
  C10_HOST_DEVICE static Real larger(Real a, Real b) { return a > b ? a : b; }
  C10_HOST_DEVICE static Real clamp(Real x, Real low, Real high) {
    return x < low ? low : x > high ? high : x;
  }
  C10_HOST_DEVICE static Real tent(Real x) { return larger(1 - std::fabs(x), 0); }

  // Each linear half adds its length times its middle value. A difference of antiderivatives
  // would lose every digit on a thin bin.
  C10_HOST_DEVICE static Real tent_mean(Real low, Real high) {
    if (!(high > low)) return tent(low);
    const Real a = clamp(low, -1, 0), b = clamp(high, -1, 0);
    const Real c = clamp(low, 0, 1), d = clamp(high, 0, 1);
    return ((b - a) * (1 + (a + b) / 2) + (d - c) * (1 - (c + d) / 2)) / (high - low);
  }

  // RoIAlign moves samples within one cell of the map onto it, and counts the others as zero.
  C10_HOST_DEVICE Real sampled_weight(int bin, int cell) const {
    const Real step = bin_size_ / samples_, first = edge(bin) + step / 2;
    Real skipped = 0, count = samples_;
    if (step >= 0.5) {  // at most six samples are then near the cell
      skipped = clamp(std::floor((cell - 1 - first) / step), 0, samples_);
      count = clamp(samples_ - skipped, 0, 6);
    }
    Real sum = 0;
    for (int k = 0; k < count; ++k) {
      const Real x = first + (skipped + k) * step;
      if (x >= -1 && x <= cells_) sum += tent(clamp(x, 0, cells_ - 1) - cell);
    }
    return sum / samples_;
  }

  C10_HOST_DEVICE Real edge(int bin) const { return start_ + bin * bin_size_; }

  Real start_, bin_size_, scale_, samples_;
  int bins_, cells_;
  bool valid_;
};

}  // namespace iou_d2
