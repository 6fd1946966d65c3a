// The weight gradient of a depthwise convolution. For ConvNeXt's 7x7 kernels, oneDNN's takes ten
// times as long as the forward pass.
#include <vector>

#include "simd.h"
#include "tasks.h"

namespace iou_d2 {
namespace {

constexpr int kLeastChannels = 16;  // one vector, on any instruction set

// One row of the kernel, for all channels: result[kx][c].
template <int K, class T>
void kernel_row(Isa isa, const T* grad, const T* input, int64_t images, int height, int width,
                int channels, int ky, float* result, Scratch<float>& scratch) {
  float* padded = scratch.get((width + K) * kLeastChannels);
  with_simd(isa, [=](auto bytes) ALWAYS_INLINE {
    using S = Simd<float, decltype(bytes)::value>;
    constexpr int n = S::kLanes;
    std::fill_n(padded, (width + K) * n, 0.0f);
    // The last vector overlaps the one before it instead of running past the end.
    for (int next = 0; next < channels; next += n) {
      const int c = std::min(next, channels - n);
      typename S::Vec sums[K] = {};
      for (int64_t image = 0; image < images; ++image)
        for (int y = std::max(0, K / 2 - ky); y < std::min(height, height + K / 2 - ky); ++y) {
          const T* from = input + ((image * height + y + ky - K / 2) * width) * channels + c;
          const T* pull = grad + ((image * height + y) * width) * channels + c;
          for (int64_t x = 0; x < width; ++x)
            S::store(padded + (x + K / 2) * n, S::load(from + x * channels));
          for (int64_t x = 0; x < width; ++x) {
            const auto weight = S::load(pull + x * channels);
#pragma GCC unroll 7
            for (int kx = 0; kx < K; ++kx) sums[kx] += weight * S::load(padded + (x + kx) * n);
          }
        }
      for (int kx = 0; kx < K; ++kx) S::store(result + kx * channels + c, sums[kx]);
    }
  });
}

template <class T>
void all_rows(const Tensor& grad, const Tensor& input, int size, float* result) {
  const Isa isa = choose_isa();
  const auto row = size == 3 ? kernel_row<3, T> : size == 5 ? kernel_row<5, T> : kernel_row<7, T>;
  const T* pulls = static_cast<const T*>(grad.data_ptr());
  const T* cells = static_cast<const T*>(input.data_ptr());
  const int64_t images = input.size(0);
  const int height = input.size(1), width = input.size(2), channels = input.size(3);
  for_each_task<Scratch<float>>(size, [&](int64_t ky, Scratch<float>& scratch) {
    row(isa, pulls, cells, images, height, width, channels, ky, result + ky * size * channels,
        scratch);
  });
}

// [N, H, W, C] twice -> float32 [size, size, C], at stride 1 with padding size / 2.
Tensor depthwise_weight_grad(Tensor grad, Tensor input, int64_t size) {
  const ScalarType dtype = input.scalar_type();
  STD_TORCH_CHECK(input.dim() == 4 && grad.dim() == 4 && grad.scalar_type() == dtype &&
                      (dtype == ScalarType::Float || dtype == ScalarType::BFloat16),
                  "both tensors must be [N, H, W, C], in float32 or bfloat16");
  for (int axis = 0; axis < 4; ++axis)
    STD_TORCH_CHECK(grad.size(axis) == input.size(axis) && input.size(axis) < INT32_MAX,
                    "the gradient must have the input's shape");
  STD_TORCH_CHECK(input.size(3) >= kLeastChannels && (size == 3 || size == 5 || size == 7),
                  "there must be 16 channels or more, and a kernel of 3, 5 or 7");
  const Tensor result =
      torch::stable::new_empty(input, {size, size, input.size(3)}, ScalarType::Float);
  const auto run = dtype == ScalarType::Float ? all_rows<float> : all_rows<c10::BFloat16>;
  run(torch::stable::contiguous(grad), torch::stable::contiguous(input), size,
      result.mutable_data_ptr<float>());
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) {
  m.impl("depthwise_weight_grad", TORCH_BOX(&depthwise_weight_grad));
}

}  // namespace iou_d2
