// Greedy and soft NMS on a GPU, without a word to the host.
//
// Boxes are sorted by group and then by falling key. A block starts for each position, and the one
// at the start of a group handles all of it, so the number of groups need not be known.
#include <optional>

#include "../nms_rules.h"
#include "launch.h"

namespace iou_d2 {
namespace cuda_nms {

struct Sorted {
  const Corners* boxes;
  const int64_t* groups;
  int* order;  // position -> box
  int count;

  __device__ Corners box(int position) const { return boxes[order[position]]; }

  // The end of the group that starts at `position`, or `position` if none starts there.
  __device__ int end_of_group(int position) const {
    const int64_t group = groups[order[position]];
    if (position > 0 && groups[order[position - 1]] == group) return position;
    int low = position + 1, high = count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (groups[order[middle]] == group)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }
};

// Each box counts those that come before it: quadratic like the suppression itself, but parallel.
// Without keys, a group keeps its order.
__global__ void sort_boxes(Sorted sorted, const float* keys) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= sorted.count) return;
  const int64_t group = sorted.groups[i];
  const float key = keys ? ordered(keys[i]) : 0;
  int position = 0;
  for (int j = 0; j < sorted.count; ++j) {
    const float other = keys ? ordered(keys[j]) : 0;
    position += sorted.groups[j] == group ? other > key || (other == key && j < i)
                                          : sorted.groups[j] < group;
  }
  sorted.order[position] = i;
}

__global__ void find_leaders(Sorted sorted, float threshold, int64_t* leaders) {
  const int begin = blockIdx.x, end = sorted.end_of_group(begin);
  if (begin == end) return;
  // A box leads itself until another claims it.
  for (int j = begin + threadIdx.x; j < end; j += kThreads)
    leaders[sorted.order[j]] = sorted.order[j];
  for (int i = begin; i < end; ++i) {
    __syncthreads();
    const int pick = sorted.order[i];
    if (leaders[pick] != pick) continue;
    for (int j = i + 1 + threadIdx.x; j < end; j += kThreads) {
      const int other = sorted.order[j];
      if (leaders[other] == other && overlap_of(sorted.box(i), sorted.box(j)) > threshold)
        leaders[other] = pick;
    }
  }
}

// The first position in [begin, end) with the highest key(position), or -1 if all keys are NaN.
// Every thread of the block must call it, and all get the answer.
template <class Key>
__device__ int best_position(int begin, int end, const Key& key) {
  __shared__ float keys[kThreads];
  __shared__ int positions[kThreads];
  const auto offer = [&](float candidate, int position) {
    const int held = positions[threadIdx.x];
    const float best = keys[threadIdx.x];
    if (position < 0 || candidate != candidate) return;
    if (held < 0 || candidate > best || (candidate == best && position < held))
      keys[threadIdx.x] = candidate, positions[threadIdx.x] = position;
  };
  keys[threadIdx.x] = 0, positions[threadIdx.x] = -1;
  for (int j = begin + threadIdx.x; j < end; j += kThreads) offer(key(j), j);
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) offer(keys[threadIdx.x + half], positions[threadIdx.x + half]);
  }
  __syncthreads();
  const int answer = positions[0];
  __syncthreads();
  return answer;
}

// `live` holds each position's current score, and NaN once it is picked.
__global__ void decay_scores(Sorted sorted, const float* scores, const float* guide, Decay decay,
                             float* live, float* decayed) {
  const int begin = blockIdx.x, end = sorted.end_of_group(begin);
  if (begin == end) return;
  for (int j = begin + threadIdx.x; j < end; j += kThreads) {
    live[j] = scores[sorted.order[j]];
    decayed[sorted.order[j]] = kDropped;
  }
  while (true) {
    __syncthreads();
    const int pick = best_position(begin, end, [&](int j) {
      return !(live[j] >= decay.min_score) ? NAN
             : guide                       ? ordered(guide[sorted.order[j]])
                                           : live[j];
    });
    if (pick < 0) return;
    const Corners box = sorted.box(pick);
    const int donor = !guide ? -1 : best_position(begin, end, [&](int j) {
      return live[j] > live[pick] && overlap_of(box, sorted.box(j)) > decay.threshold ? live[j]
                                                                                      : NAN;
    });
    if (threadIdx.x == 0) {
      decayed[sorted.order[pick]] = live[donor < 0 ? pick : donor];
      if (donor >= 0) live[donor] = live[pick];
      live[pick] = NAN;
    }
    __syncthreads();
    for (int j = begin + threadIdx.x; j < end; j += kThreads)
      live[j] *= decay.factor(overlap_of(box, sorted.box(j)));
  }
}

const float* floats(const Tensor& tensor) { return static_cast<const float*>(tensor.data_ptr()); }

// Sorts on construction, and owns the memory that `sorted` points into.
struct Sorting {
  const Tensor boxes, groups, order;
  const Sorted sorted;

  Sorting(const Tensor& given_boxes, const Tensor& given_groups, const float* keys)
      : boxes(checked_boxes(given_boxes)),
        groups(checked_column(given_groups, boxes, ScalarType::Long)),
        order(torch::stable::new_empty(boxes, {boxes.size(0)}, ScalarType::Int)),
        sorted{static_cast<const Corners*>(boxes.data_ptr()),
               static_cast<const int64_t*>(groups.data_ptr()), static_cast<int*>(order.data_ptr()),
               int(boxes.size(0))} {
    launch(sort_boxes, boxes, (boxes.size(0) + kThreads - 1) / kThreads, sorted, keys);
  }
};

Tensor nms_leaders(Tensor boxes, Tensor key_tensor, Tensor groups, double threshold) {
  const Tensor keys = checked_column(key_tensor, boxes, ScalarType::Float);
  const Sorting sorting(boxes, groups, floats(keys));
  const Tensor leaders = torch::stable::new_empty(boxes, {boxes.size(0)}, ScalarType::Long);
  launch(find_leaders, boxes, boxes.size(0), sorting.sorted, float(threshold),
         static_cast<int64_t*>(leaders.data_ptr()));
  return leaders;
}

Tensor soft_nms(Tensor boxes, Tensor score_tensor, std::optional<Tensor> guide_tensor,
                Tensor groups, double threshold, bool gaussian, double sigma, double min_score) {
  const Tensor scores = checked_column(score_tensor, boxes, ScalarType::Float);
  const Tensor guide = checked_column(guide_tensor.value_or(scores), boxes, ScalarType::Float);
  const Sorting sorting(boxes, groups, nullptr);
  const Tensor live = torch::stable::empty_like(scores),
               decayed = torch::stable::empty_like(scores);
  launch(decay_scores, boxes, boxes.size(0), sorting.sorted, floats(scores),
         guide_tensor ? floats(guide) : nullptr,
         Decay{float(threshold), float(sigma), float(min_score), gaussian},
         static_cast<float*>(live.data_ptr()), static_cast<float*>(decayed.data_ptr()));
  return decayed;
}

REGISTER_CUDA_KERNELS(m) {
  m.impl("nms_leaders", TORCH_BOX(&nms_leaders));
  m.impl("soft_nms", TORCH_BOX(&soft_nms));
}

}  // namespace cuda_nms
}  // namespace iou_d2
