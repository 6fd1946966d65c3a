// Pooling on a GPU: memory, launches and registration.
#include <algorithm>

#include "../pooling_operators.h"
#include "pooling_kernels.cuh"

namespace iou_d2 {
namespace cuda {

// Selects the functions of this file, for features of type T.
template <class T>
struct Of {};

template <class T>
Pyramid<T> describe(const std::vector<Tensor>& tensors, const std::vector<double>& scales) {
  STD_TORCH_CHECK(tensors.size() <= kMaxLevels, "a GPU pools at most ", kMaxLevels,
                  " levels in a call");
  Pyramid<T> pyramid{{}, int(tensors.size()), tensors[0].size(0), tensors[0].size(1)};
  for (int level = 0; level < pyramid.levels; ++level) {
    const Tensor& t = tensors[level];
    pyramid.maps[level] = {static_cast<T*>(t.data_ptr()),
                           t.stride(0),
                           t.stride(1),
                           t.stride(2),
                           t.stride(3),
                           int(t.size(2)),
                           int(t.size(3)),
                           scales[level]};
  }
  return pyramid;
}

// A plan on the device, with the tensors that own its memory.
template <class T>
class Planned {
  using Real = Sum<T>;

 public:
  const Pyramid<const T> pyramid;
  DevicePlan<Real> plan{};

  Planned(const PoolingArguments& arguments, bool with_slopes)
      : pyramid(describe<const T>(arguments.features, arguments.scales)),
        rois_(torch::stable::contiguous(arguments.rois)) {
    plan.boxes = rois_.size(0), plan.height = arguments.height, plan.width = arguments.width;
    for (const Tensor& map : arguments.features) {
      plan.row_places = std::max(plan.row_places, map.size(2) + 2 * plan.height);
      plan.column_places = std::max(plan.column_places, map.size(3) + 2 * plan.width);
    }
    const int64_t bins = plan.boxes * (plan.height + plan.width);
    const int64_t places = plan.boxes * (plan.row_places + plan.column_places);
    plan.placements = allocate<Placement>(plan.boxes);
    plan.spans = allocate<Span>(bins);
    plan.weights = allocate<Real>(places);
    plan.slopes = with_slopes ? allocate<Slopes<Real>>(places) : nullptr;
    const Tensor levels = torch::stable::contiguous(arguments.levels);
    launch(plan_boxes<T, Real>, rois_, (bins + kThreads - 1) / kThreads, pyramid, plan,
           static_cast<const Real*>(rois_.data_ptr()),
           static_cast<const int64_t*>(levels.data_ptr()), int(arguments.sampling_ratio),
           arguments.aligned);
  }

 private:
  template <class Item>
  Item* allocate(int64_t count) {
    owners_.push_back(
        torch::stable::new_empty(rois_, {count * int64_t(sizeof(Item))}, ScalarType::Byte));
    return static_cast<Item*>(owners_.back().data_ptr());
  }

  const Tensor rois_;
  std::vector<Tensor> owners_;
};

template <class T>
Tensor pool(Of<T>, const PoolingArguments& arguments) {
  const Planned<T> planned(arguments, false);
  const int64_t boxes = planned.plan.boxes, channels = arguments.channels();
  const Tensor output = torch::stable::new_empty(
      arguments.features[0], {boxes, channels, arguments.height, arguments.width});
  launch(pool_boxes<T, Sum<T>>, output, boxes * ((channels + kTileChannels - 1) / kTileChannels),
         planned.pyramid, planned.plan, static_cast<T*>(output.data_ptr()));
  return output;
}

template <class T>
std::vector<Tensor> feature_grad(Of<T>, const Tensor& grad, const PoolingArguments& arguments) {
  const Planned<T> planned(arguments, false);
  const Tensor by_bin = torch::stable::contiguous(grad, MemoryFormat::ChannelsLast);
  std::vector<Tensor> results;
  for (const Tensor& map : arguments.features) results.push_back(empty_gradient(map));
  const Pyramid<T> pyramid = describe<T>(results, arguments.scales);
  int64_t blocks = 0;
  for (int level = 0; level < pyramid.levels; ++level) blocks += blocks_of_level(pyramid, level);
  launch(gather_feature_grad<T, Sum<T>>, grad, blocks, pyramid, planned.plan,
         static_cast<const T*>(by_bin.data_ptr()));
  return results;
}

template <class T>
Tensor box_grad(Of<T>, const Tensor& grad, const PoolingArguments& arguments) {
  const Planned<T> planned(arguments, true);
  const Tensor by_bin = torch::stable::contiguous(grad, MemoryFormat::ChannelsLast);
  const Tensor result = torch::stable::new_empty(arguments.rois, arguments.rois.sizes());
  launch(differentiate_boxes<T, Sum<T>>, grad, planned.plan.boxes, planned.pyramid, planned.plan,
         static_cast<const T*>(by_bin.data_ptr()), static_cast<Sum<T>*>(result.data_ptr()));
  return result;
}

REGISTER_CUDA_KERNELS(m) { PoolingOperators<Of>::add_to(m); }

}  // namespace cuda
}  // namespace iou_d2
