// The arithmetic for one box, a row of bins at a time and one axis after the other. Channels are
// innermost and come in whole blocks. A "tile" holds the box's output or its gradient as
// [bins, channels]; a "strip" is [the box's columns, channels], between the two axes' passes.
#pragma once

#include <array>

#include "pooling_plan.h"

namespace iou_d2 {

constexpr int kBlock = 64;

// Channels-last cells of a window of one feature map.
template <class T>
struct Cells {
  T* data;
  Window window;
  int64_t row_stride, column_stride;

  T* at(int y, int x) const {
    return data + (y - window.rows.begin) * row_stride + (x - window.columns.begin) * column_stride;
  }
};

// One block of channels in registers.
template <class Real, int Bytes>
struct Block {
  using S = Simd<Real, Bytes>;
  static constexpr int kVectors = kBlock / S::kLanes;
  typename S::Vec vectors[kVectors] = {};

  template <class T>
  ALWAYS_INLINE void add(Real weight, const T* from) {
#pragma GCC unroll 32
    for (int k = 0; k < kVectors; ++k) vectors[k] += weight * S::load(from + k * S::kLanes);
  }

  ALWAYS_INLINE void add_to(Real* to, Real weight) const {
#pragma GCC unroll 32
    for (int k = 0; k < kVectors; ++k, to += S::kLanes)
      S::store(to, S::load(to) + weight * vectors[k]);
  }

  ALWAYS_INLINE void store(Real* to) const {
#pragma GCC unroll 32
    for (int k = 0; k < kVectors; ++k) S::store(to + k * S::kLanes, vectors[k]);
  }

  // Still to be summed over lanes.
  ALWAYS_INLINE typename S::Vec dot(const Real* other) const {
    typename S::Vec sum = {};
#pragma GCC unroll 32
    for (int k = 0; k < kVectors; ++k) sum += vectors[k] * S::load(other + k * S::kLanes);
    return sum;
  }
};

template <class T, class Real>
void pool_box(const Plan<Real>& plan, const Box& box, Cells<const T> cells, int64_t channels,
              Real* tile, Scratch<Real>& scratch) {
  const Span across = box.window.columns;
  if (across.size() == 0) return void(std::fill_n(tile, plan.height * plan.width * channels, 0));
  Real* strip = scratch.get(across.size() * channels);
  const Real* weights = plan.weights.data();
  with_simd(plan.isa, [=, height = plan.height, width = plan.width](auto bytes) ALWAYS_INLINE {
    using B = Block<Real, decltype(bytes)::value>;
    for (int row = 0; row < height; ++row) {
      const Bin rows = box.rows[row];
      for (int x = 0; x < across.size(); ++x)
        for (int64_t c = 0; c < channels; c += kBlock) {
          B sum;
          for (int j = 0; j < rows.size(); ++j)
            sum.add(weights[rows.offset + j], cells.at(rows.begin + j, across.begin + x) + c);
          sum.store(strip + x * channels + c);
        }
      for (int column = 0; column < width; ++column) {
        const Bin columns = box.columns[column];
        for (int64_t c = 0; c < channels; c += kBlock) {
          B sum;
          for (int i = 0; i < columns.size(); ++i)
            sum.add(weights[columns.offset + i],
                    strip + (columns.begin - across.begin + i) * channels + c);
          sum.store(tile + (row * width + column) * channels + c);
        }
      }
    }
  });
}

// Adds one block of the box's feature gradient to those of its rows that `cells` holds.
template <class Real>
void spread_box(const Plan<Real>& plan, const Box& box, Cells<Real> cells, const Real* tile,
                Scratch<Real>& scratch) {
  const Span across = box.window.columns;
  Real* strip = scratch.get(across.size() * kBlock);
  const Real* weights = plan.weights.data();
  with_simd(plan.isa, [=, height = plan.height, width = plan.width](auto bytes) ALWAYS_INLINE {
    using B = Block<Real, decltype(bytes)::value>;
    for (int row = 0; row < height; ++row) {
      const Bin rows = box.rows[row];
      const int top = std::max(rows.begin, cells.window.rows.begin);
      const int bottom = std::min(rows.end, cells.window.rows.end);
      if (top >= bottom) continue;
      std::fill_n(strip, across.size() * kBlock, 0);
      for (int column = 0; column < width; ++column) {
        const Bin columns = box.columns[column];
        B grad;
        grad.add(1, tile + (row * width + column) * kBlock);
        for (int i = 0; i < columns.size(); ++i)
          grad.add_to(strip + (columns.begin - across.begin + i) * kBlock,
                      weights[columns.offset + i]);
      }
      for (int x = 0; x < across.size(); ++x) {
        B grad;
        grad.add(1, strip + x * kBlock);
        for (int y = top; y < bottom; ++y)
          grad.add_to(cells.at(y, across.begin + x), weights[rows.offset + y - rows.begin]);
      }
    }
  });
}

// The gradient of (x1, y1, x2, y2), summed over the given channels.
template <class T, class Real>
std::array<Real, 4> differentiate_box(const Plan<Real>& plan, const Box& box, Cells<const T> cells,
                                      int64_t channels, const Real* tile) {
  const Real* weights = plan.weights.data();
  const Slopes<Real>* slopes = plan.slopes.data();
  std::array<Real, 4> result;
  with_simd(plan.isa, [&](auto bytes) ALWAYS_INLINE {
    using B = Block<Real, decltype(bytes)::value>;
    typename B::S::Vec x1 = {}, y1 = {}, x2 = {}, y2 = {};
    for (int bin = 0; bin < plan.height * plan.width; ++bin) {
      const Bin rows = box.rows[bin / plan.width], columns = box.columns[bin % plan.width];
      for (int y = 0; y < rows.size(); ++y)
        for (int x = 0; x < columns.size(); ++x) {
          typename B::S::Vec dot = {};
          for (int64_t c = 0; c < channels; c += kBlock) {
            B cell;
            cell.add(1, cells.at(rows.begin + y, columns.begin + x) + c);
            dot += cell.dot(tile + bin * channels + c);
          }
          const int64_t j = rows.offset + y, i = columns.offset + x;
          x1 += weights[j] * slopes[i].low * dot;
          x2 += weights[j] * slopes[i].high * dot;
          y1 += weights[i] * slopes[j].low * dot;
          y2 += weights[i] * slopes[j].high * dot;
        }
    }
    result = {B::S::total(x1), B::S::total(y1), B::S::total(x2), B::S::total(y2)};
  });
  return result;
}

}  // namespace iou_d2
