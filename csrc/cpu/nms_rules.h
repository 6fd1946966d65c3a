// What greedy and soft NMS share. Of boxes with equal keys, the earlier is picked first.
#pragma once

#include <cmath>

#include "../tensors.h"

namespace iou_d2 {

// The score of a box that Soft-NMS drops.
constexpr float kDropped = -INFINITY;

struct Corners {
  float x1, y1, x2, y2;
};

// 0 where it is undefined. Free of branches, so that loops over it vectorise.
inline float overlap_of(Corners a, Corners b) {
  const float width = (b.x2 < a.x2 ? b.x2 : a.x2) - (b.x1 > a.x1 ? b.x1 : a.x1);
  const float height = (b.y2 < a.y2 ? b.y2 : a.y2) - (b.y1 > a.y1 ? b.y1 : a.y1);
  const float common = (width > 0 ? width : 0) * (height > 0 ? height : 0);
  const float iou =
      common / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - common);
  return iou > 0 ? iou : 0;
}

// NaN would break the ordering that picking relies on, so it comes last.
inline float ordered(float key) { return key == key ? key : kDropped; }

struct Decay {
  float threshold, sigma, min_score;
  bool gaussian;

  float factor(float overlap) const {
    if (gaussian) return overlap > 0 ? std::exp(-overlap * overlap / sigma) : 1;
    return overlap >= threshold ? 1 - overlap : 1;
  }
};

inline Tensor checked_boxes(const Tensor& boxes) {
  STD_TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4 && boxes.size(0) < INT32_MAX &&
                      boxes.scalar_type() == ScalarType::Float,
                  "boxes must be float32 [N, 4]");
  return torch::stable::contiguous(boxes);
}

inline Tensor checked_column(const Tensor& column, const Tensor& boxes, ScalarType dtype) {
  check_same_device(column, boxes);
  STD_TORCH_CHECK(
      column.dim() == 1 && column.size(0) == boxes.size(0) && column.scalar_type() == dtype,
      "NMS needs one float32 score and one int64 group for each box");
  return torch::stable::contiguous(column);
}

}  // namespace iou_d2
