// What the three pooling kernels share: each box's weights, and an order of
// work that keeps neighbouring boxes together in the cache.
#pragma once

#include <tuple>
#include <vector>

#include "../pooling_operators.h"
#include "simd.h"
#include "tasks.h"

namespace iou_d2 {

struct Window {
  Span rows, columns;
  int64_t area() const { return int64_t(rows.size()) * columns.size(); }
};

// The cells of one bin along one axis, and where the plan holds their weights.
struct Bin : Span {
  int64_t offset;
};

struct Box {
  int64_t index, level, image;
  Window window;  // every cell that it reads
  const Bin* rows;
  const Bin* columns;
};

// A run of boxes on one image of one level.
struct BoxRun {
  const Box* first;
  const Box* last;
  const Box* begin() const { return first; }
  const Box* end() const { return last; }
};

template <class Real>
class Plan {
 public:
  const Isa isa = choose_isa();
  const int height, width;
  const int64_t channels;
  std::vector<Box> boxes;  // by level, image and position
  std::vector<Real> weights;
  std::vector<Slopes<Real>> slopes;

  Plan(const PoolingArguments& arguments, bool with_slopes)
      : height(arguments.height), width(arguments.width), channels(arguments.channels()) {
    const std::vector<Axis> axes = place_boxes(arguments);
    if (with_slopes) slopes.resize(weights.size());
    torch::stable::parallel_for(0, boxes.size(), 32, [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        weigh(axes[2 * r], boxes[r].rows, height);
        weigh(axes[2 * r + 1], boxes[r].columns, width);
      }
    });
    std::sort(boxes.begin(), boxes.end(), [](const Box& a, const Box& b) {
      const auto key = [](const Box& box) {
        const Window& w = box.window;
        return std::tuple(box.level, box.image, w.rows.begin / 16, w.columns.begin, box.index);
      };
      return key(a) < key(b);
    });
  }

  BoxRun on_map(int64_t level, int64_t image) const {
    const auto first_from = [&](int64_t from) {
      return std::partition_point(boxes.data(), boxes.data() + boxes.size(), [&](const Box& box) {
        return std::pair(box.level, box.image) < std::pair(level, from);
      });
    };
    return {first_from(image), first_from(image + 1)};
  }

 private:
  std::vector<Bin> bins_;

  // Fills `boxes` and `bins_`, and returns each box's vertical and horizontal axis.
  std::vector<Axis> place_boxes(const PoolingArguments& arguments) {
    const Tensor rois = torch::stable::contiguous(arguments.rois);
    const Tensor levels = torch::stable::contiguous(arguments.levels);
    const int64_t count = rois.size(0), images = arguments.features[0].size(0);
    const Real* roi = rois.const_data_ptr<Real>();
    const int64_t* level_of = levels.const_data_ptr<int64_t>();
    std::vector<Axis> axes;
    bins_.resize(count * (height + width));
    Bin* next_bin = bins_.data();
    int64_t cells = 0;
    for (int64_t r = 0; r < count; ++r, roi += 5) {
      const int64_t level = level_of[r];
      STD_TORCH_CHECK(roi[0] >= 0 && roi[0] < images && roi[0] == std::floor(roi[0]), "box ", r,
                      " has batch index ", roi[0], ", but the batch holds ", images, " images");
      STD_TORCH_CHECK(level >= 0 && level < int64_t(arguments.features.size()), "box ", r,
                      " has level ", level, ", but there are ", arguments.features.size());
      const auto cut = [&](Real low, Real high, int bins, int dimension) {
        axes.emplace_back(low, high, arguments.scales[level], bins,
                          arguments.features[level].size(dimension), arguments.sampling_ratio,
                          arguments.aligned);
        Span whole;
        for (int bin = 0; bin < bins; ++bin) {
          const Span span = axes.back().span(bin);
          *next_bin++ = {span, cells};
          cells += span.size();
          whole = join(whole, span);
        }
        return whole;
      };
      const Bin* rows = next_bin;
      Window window{cut(roi[2], roi[4], height, 2), cut(roi[1], roi[3], width, 3)};
      if (window.area() == 0) window = {};
      boxes.push_back({r, level, int64_t(roi[0]), window, rows, rows + height});
    }
    weights.resize(cells);
    return axes;
  }

  void weigh(const Axis& axis, const Bin* bins, int count) {
    for (int bin = 0; bin < count; ++bin)
      for (int cell = bins[bin].begin; cell < bins[bin].end; ++cell) {
        const int64_t at = bins[bin].offset + cell - bins[bin].begin;
        weights[at] = axis.weight(bin, cell);
        if (slopes.empty()) continue;
        const auto [low, high] = axis.slopes(bin, cell);
        slopes[at] = {Real(low), Real(high)};
      }
  }
};

}  // namespace iou_d2
