// The three pooling operators up to where devices differ: arguments, checks and dtypes.
#pragma once

#include <vector>

#include "pooling_axis.h"
#include "tensors.h"

namespace iou_d2 {

struct PoolingArguments {
  const std::vector<Tensor>& features;  // each [N, C, H, W], with any strides
  const Tensor& rois;                   // [R, 5]
  const Tensor& levels;                 // [R], positions in `features`
  const std::vector<double>& scales;
  int64_t height, width, sampling_ratio;
  bool aligned;

  int64_t channels() const { return features[0].size(1); }
  ScalarType dtype() const { return features[0].scalar_type(); }

  void check() const {
    STD_TORCH_CHECK(!features.empty() && features.size() == scales.size(),
                    "pooling needs one scale for each of at least one feature map");
    for (const Tensor& map : features)
      STD_TORCH_CHECK(map.dim() == 4 && map.size(0) == features[0].size(0) &&
                          map.size(1) == channels() && map.scalar_type() == dtype() &&
                          map.size(2) < INT32_MAX && map.size(3) < INT32_MAX,
                      "feature maps must be [N, C, H, W] with the same N, C and dtype");
    for (const Tensor& map : features) check_same_device(map, rois);
    check_same_device(levels, rois);
    const auto coordinates = dtype() == ScalarType::Double ? dtype() : ScalarType::Float;
    STD_TORCH_CHECK(rois.dim() == 2 && rois.size(1) == 5 && rois.scalar_type() == coordinates,
                    "rois must be [R, 5]: float64 for float64 features, otherwise float32");
    STD_TORCH_CHECK(levels.dim() == 1 && levels.size(0) == rois.size(0) &&
                        levels.scalar_type() == ScalarType::Long,
                    "levels must be int64, one for each box");
    STD_TORCH_CHECK(height > 0 && width > 0 && height <= 4096 && width <= 4096,
                    "output_size must be between 1 and 4096");
    STD_TORCH_CHECK(sampling_ratio >= kExact && sampling_ratio <= 4096,
                    "sampling_ratio must be between -1 and 4096");
  }

  // Returns it with the bins of each channel evenly spaced, as in either usual layout.
  Tensor checked_gradient(const Tensor& grad) const {
    check_same_device(grad, rois);
    STD_TORCH_CHECK(grad.dim() == 4 && grad.size(0) == rois.size(0) && grad.size(1) == channels() &&
                        grad.size(2) == height && grad.size(3) == width &&
                        grad.scalar_type() == dtype(),
                    "the gradient must have the output's shape and dtype");
    return grad.stride(2) == width * grad.stride(3) ? grad : torch::stable::contiguous(grad);
  }
};

// The shape rule in iou_d2/ops/library.py promises this layout.
inline Tensor empty_gradient(const Tensor& map) {
  const auto format = map.stride(1) == 1 ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous;
  return torch::stable::empty(map.sizes(), map.scalar_type(), std::nullopt, map.device(),
                              std::nullopt, format);
}

// A device defines `pool`, `feature_grad` and `box_grad` beside its tag Of<T>.
template <template <class> class Of>
class PoolingOperators {
 public:
  template <class Library>
  static void add_to(Library& library) {
    library.impl("pool", TORCH_BOX(&run_pool));
    library.impl("_pool_feature_grad", TORCH_BOX(&run_feature_grad));
    library.impl("_pool_box_grad", TORCH_BOX(&run_box_grad));
  }

 private:
  template <class Run>
  static auto checked(const PoolingArguments& arguments, const Run& run) {
    arguments.check();
    const ScalarType dtype = arguments.dtype();
    if (dtype == ScalarType::Double) return run(Of<double>{}, arguments);
    if (dtype == ScalarType::BFloat16) return run(Of<c10::BFloat16>{}, arguments);
    if (dtype == ScalarType::Half) return run(Of<c10::Half>{}, arguments);
    STD_TORCH_CHECK(dtype == ScalarType::Float,
                    "features must be float32, float64, bfloat16 or float16");
    return run(Of<float>{}, arguments);
  }

  static Tensor run_pool(std::vector<Tensor> features, Tensor rois, Tensor levels,
                         std::vector<double> scales, int64_t height, int64_t width, int64_t ratio,
                         bool aligned) {
    return checked({features, rois, levels, scales, height, width, ratio, aligned},
                   [](auto of, auto& arguments) { return pool(of, arguments); });
  }

  static std::vector<Tensor> run_feature_grad(Tensor grad, std::vector<Tensor> features,
                                              Tensor rois, Tensor levels,
                                              std::vector<double> scales, int64_t height,
                                              int64_t width, int64_t ratio, bool aligned) {
    return checked({features, rois, levels, scales, height, width, ratio, aligned},
                   [&](auto of, auto& arguments) {
                     return feature_grad(of, arguments.checked_gradient(grad), arguments);
                   });
  }

  static Tensor run_box_grad(Tensor grad, std::vector<Tensor> features, Tensor rois, Tensor levels,
                             std::vector<double> scales, int64_t height, int64_t width,
                             int64_t ratio, bool aligned) {
    STD_TORCH_CHECK(ratio == kExact, "only PrRoIPool has a box gradient");
    return checked({features, rois, levels, scales, height, width, ratio, aligned},
                   [&](auto of, auto& arguments) {
                     return box_grad(of, arguments.checked_gradient(grad), arguments);
                   });
  }
};

}  // namespace iou_d2
