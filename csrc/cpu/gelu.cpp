// GELU(x + bias) and its gradient. PyTorch's take as long as the matrix products around them.
#include <tuple>

#include "rows.h"

namespace iou_d2 {
namespace {

constexpr int kMultiple = 16;

// The standard normal distribution at x, to about 3e-7.
template <class S>
struct Normal {
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;
  Vec density, cumulative;

  ALWAYS_INLINE explicit Normal(Vec x) {
    Vec size = S::abs(x);
    // The cap keeps subnormal numbers away.
    size = S::select(S::sign_mask(Bits(size - 10.0f)), size, Vec{} + 10.0f);

    // exp(-x^2 / 2) = 2^whole * 2^part. Adding 1.5 * 2^23 leaves `whole` in the lowest bits.
    const Vec power = size * size * -0.72134752f, shifted = power + 12582912.0f;
    const Vec part = power - (shifted - 12582912.0f);
    Vec bell = part * 1.3276471e-3f + 9.6755413e-3f;
    for (float term : {5.5507133e-2f, 0.24022120f, 0.69314697f, 1.0f}) bell = bell * part + term;
    bell = Vec(Bits(bell) + (Bits(shifted) << 23));

    // Abramowitz and Stegun, 26.2.17.
    const Vec t = 1.0f / (1.0f + 0.2316419f * size);
    Vec tail = t * 1.330274429f - 1.821255978f;
    for (float term : {1.781477937f, -0.356563782f, 0.319381530f}) tail = tail * t + term;
    density = bell * 0.39894228f;
    tail *= t * density;
    cumulative = S::select(S::sign_mask(Bits(x)), tail, 1.0f - tail);
  }
};

Tensor bias_gelu(Tensor input, Tensor bias) {
  check_rows(input, input, kMultiple);
  const Tensor output = torch::stable::empty_like(input);
  const float* shift = per_channel(bias, input);
  const void* from = input.data_ptr();
  void* to = output.data_ptr();
  const int64_t channels = input.size(1);
  for_each_row_task(
      input, [=](auto type, auto bytes, int64_t, int64_t first, int64_t end) ALWAYS_INLINE {
        using T = decltype(type);
        using S = Simd<float, decltype(bytes)::value>;
        for (int64_t row = first * channels; row < end * channels; row += channels)
          for (int64_t c = 0; c < channels; c += S::kLanes) {
            const auto x = S::load(static_cast<const T*>(from) + row + c) + S::load(shift + c);
            S::store(static_cast<T*>(to) + row + c, x * Normal<S>(x).cumulative);
          }
      });
  return output;
}

// The input's gradient, and float32 [tasks, channels] that add up to the bias's.
std::tuple<Tensor, Tensor> bias_gelu_grad(Tensor grad, Tensor input, Tensor bias) {
  check_rows(input, input, kMultiple);
  check_rows(grad, input, kMultiple);
  const int64_t channels = input.size(1);
  const Tensor output = torch::stable::empty_like(input);
  const Tensor sums =
      torch::stable::new_zeros(input, {row_tasks(input), channels}, ScalarType::Float);
  const float* shift = per_channel(bias, input);
  const void *from = input.data_ptr(), *pull = grad.data_ptr();
  void* to = output.data_ptr();
  float* totals = sums.mutable_data_ptr<float>();
  for_each_row_task(
      input, [=](auto type, auto bytes, int64_t task, int64_t first, int64_t end) ALWAYS_INLINE {
        using T = decltype(type);
        using S = Simd<float, decltype(bytes)::value>;
        float* total = totals + task * channels;
        for (int64_t row = first * channels; row < end * channels; row += channels)
          for (int64_t c = 0; c < channels; c += S::kLanes) {
            const auto x = S::load(static_cast<const T*>(from) + row + c) + S::load(shift + c);
            const Normal<S> normal(x);
            const auto result = S::load(static_cast<const T*>(pull) + row + c) *
                                (normal.cumulative + x * normal.density);
            S::store(static_cast<T*>(to) + row + c, result);
            S::store(total + c, S::load(total + c) + result);
          }
      });
  return {output, sums};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) {
  m.impl("bias_gelu", TORCH_BOX(&bias_gelu));
  m.impl("bias_gelu_grad", TORCH_BOX(&bias_gelu_grad));
}

}  // namespace iou_d2
