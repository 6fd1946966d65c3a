// Greedy and soft non-maximum suppression on the CPU, in memory linear in the number of boxes.
#include <numeric>
#include <optional>
#include <vector>

#include "nms_rules.h"
#include "simd.h"
#include "tasks.h"

namespace iou_d2 {
namespace {

// The boxes of one group, one array a coordinate so that loops over them vectorise.
struct Group {
  std::vector<int64_t> index;
  std::vector<float> x1, y1, x2, y2, overlap;

  int size() const { return index.size(); }

  void gather(const float* boxes) {
    for (auto* column : {&x1, &y1, &x2, &y2, &overlap}) column->resize(size());
    for (int i = 0; i < size(); ++i) {
      const float* box = boxes + 4 * index[i];
      x1[i] = box[0], y1[i] = box[1], x2[i] = box[2], y2[i] = box[3];
    }
  }

  void move(int from, int to) {
    index[to] = index[from];
    x1[to] = x1[from], y1[to] = y1[from], x2[to] = x2[from], y2[to] = y2[from];
  }

  // overlap[j] = IoU of boxes i and j for j in [begin, end).
  ALWAYS_INLINE void measure(int i, int begin, int end) {
    const Corners box{x1[i], y1[i], x2[i], y2[i]};
    float* __restrict out = overlap.data();
    for (int j = begin; j < end; ++j) out[j] = overlap_of(box, {x1[j], y1[j], x2[j], y2[j]});
  }
};

// Calls run(group, coordinates) on threads, with the group's `index` ascending.
template <class Run>
void for_each_group(const Tensor& box_tensor, const Tensor& group_tensor, const Run& run) {
  const Tensor boxes = checked_boxes(box_tensor);
  const Tensor groups = checked_column(group_tensor, boxes, ScalarType::Long);
  const int64_t* group_of = groups.const_data_ptr<int64_t>();
  const float* coordinates = boxes.const_data_ptr<float>();
  std::vector<int64_t> order(boxes.size(0)), starts;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto a, auto b) { return group_of[a] < group_of[b]; });
  for (size_t i = 0; i <= order.size(); ++i)
    if (i == 0 || i == order.size() || group_of[order[i]] != group_of[order[i - 1]])
      starts.push_back(i);
  for_each_task<Group>(starts.size() - 1, [&](int64_t task, Group& group) {
    group.index.assign(order.begin() + starts[task], order.begin() + starts[task + 1]);
    run(group, coordinates);
  });
}

Tensor nms_leaders(Tensor boxes, Tensor key_tensor, Tensor groups, double threshold) {
  const Isa isa = choose_isa();
  const Tensor keys = checked_column(key_tensor, boxes, ScalarType::Float);
  const Tensor result = torch::stable::new_empty(boxes, {boxes.size(0)}, ScalarType::Long);
  const float* key = keys.const_data_ptr<float>();
  int64_t* leaders = result.mutable_data_ptr<int64_t>();
  for_each_group(boxes, groups, [&](Group& group, const float* coordinates) {
    std::stable_sort(group.index.begin(), group.index.end(),
                     [&](auto a, auto b) { return ordered(key[a]) > ordered(key[b]); });
    group.gather(coordinates);
    const int count = group.size();
    std::vector<int> claimed(count, -1);
    with_simd(isa,
              [&group, count, by = claimed.data(), limit = float(threshold)](auto) ALWAYS_INLINE {
                const float* overlap = group.overlap.data();
                for (int i = 0; i < count; ++i) {
                  if (by[i] >= 0) continue;
                  by[i] = i;
                  group.measure(i, i + 1, count);
                  for (int j = i + 1; j < count; ++j)
                    by[j] = (by[j] < 0) & (overlap[j] > limit) ? i : by[j];
                }
              });
    for (int i = 0; i < count; ++i) leaders[group.index[i]] = group.index[claimed[i]];
  });
  return result;
}

Tensor soft_nms(Tensor boxes, Tensor score_tensor, std::optional<Tensor> guide_tensor,
                Tensor groups, double threshold, bool gaussian, double sigma, double min_score) {
  const Isa isa = choose_isa();
  const bool guided = guide_tensor.has_value();
  const Tensor scores = checked_column(score_tensor, boxes, ScalarType::Float);
  const Tensor guides = checked_column(guide_tensor.value_or(scores), boxes, ScalarType::Float);
  const Tensor result = torch::stable::new_empty(boxes, {boxes.size(0)});
  const float* given = scores.const_data_ptr<float>();
  const float* guide = guides.const_data_ptr<float>();
  float* decayed = result.mutable_data_ptr<float>();
  const Decay decay{float(threshold), float(sigma), float(min_score), gaussian};

  for_each_group(boxes, groups, [&](Group& group, const float* coordinates) {
    group.gather(coordinates);
    std::vector<float> score;
    for (int64_t index : group.index) {
      score.push_back(given[index]);
      decayed[index] = kDropped;
    }
    for (int count = group.size();;) {
      int pick = -1, alive = 0;
      float best = kDropped;
      for (int j = 0; j < count; ++j) {
        if (!(score[j] >= decay.min_score)) continue;
        if (alive != j) group.move(j, alive), score[alive] = score[j];
        const float key = guided ? ordered(guide[group.index[alive]]) : score[alive];
        if (pick < 0 || key > best) pick = alive, best = key;
        ++alive;
      }
      if (pick < 0) break;
      count = alive;
      with_simd(isa, [&](auto) ALWAYS_INLINE { group.measure(pick, 0, count); });
      const float* overlap = group.overlap.data();
      if (guided) {
        int donor = pick;
        for (int j = 0; j < count; ++j)
          if (overlap[j] > decay.threshold && score[j] > score[donor]) donor = j;
        std::swap(score[pick], score[donor]);
      }
      decayed[group.index[pick]] = score[pick];
      for (int j = 0; j < count; ++j) score[j] *= decay.factor(overlap[j]);
      score[pick] = std::nanf("");
    }
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) {
  m.impl("nms_leaders", TORCH_BOX(&nms_leaders));
  m.impl("soft_nms", TORCH_BOX(&soft_nms));
}

}  // namespace iou_d2
