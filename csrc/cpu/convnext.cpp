// A ConvNeXt block after its convolution, without gradient:
// residual + scale * second(GELU(first(norm(x)))). A task takes a tile of rows through all of it
// while they are in cache. The rows lie along the vectors, so the weights are read as they are, at
// any width.
#include <cmath>

#include "simd.h"
#include "tasks.h"

namespace iou_d2 {
namespace {

constexpr int kMultiple = 8;
constexpr int kTile = 48;    // rows
constexpr int kVectors = 3;  // of rows, in the matrix product's registers

void check_matrix(const Tensor& matrix) {
  STD_TORCH_CHECK(
      matrix.dim() == 2 && matrix.is_contiguous() && matrix.scalar_type() == ScalarType::Float,
      "matrices must be contiguous and float32");
  STD_TORCH_CHECK(matrix.size(1) > 0 && matrix.size(1) % kMultiple == 0,
                  "the channels must be a multiple of ", kMultiple);
}

const float* per_channel(const Tensor& values, int64_t channels) {
  STD_TORCH_CHECK(values.scalar_type() == ScalarType::Float && values.is_contiguous() &&
                      values.numel() == channels,
                  "weights and biases must be float32, with one value a channel");
  return static_cast<const float*>(values.data_ptr());
}

// x times the standard normal distribution function at x, which is right to about 3e-7.
template <class S>
ALWAYS_INLINE inline typename S::Vec gelu(typename S::Vec x) {
  using Vec = typename S::Vec;
  using Bits = typename S::Bits;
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
  tail *= t * bell * 0.39894228f;
  return x * S::select(S::sign_mask(Bits(x)), tail, 1.0f - tail);
}

struct Norm {
  const float *weight, *bias;
  int64_t channels;
  float eps;
};

// Layer norm of [channels, kTile], in place.
template <class S>
ALWAYS_INLINE inline void normalise(const Norm norm, float* tile) {
  for (float* rows = tile; rows < tile + kTile; rows += S::kLanes) {
    typename S::Vec mean = {}, squares = {}, gain = {};
    for (int64_t c = 0; c < norm.channels; ++c) mean += S::load(rows + c * kTile);
    mean /= float(norm.channels);
    for (int64_t c = 0; c < norm.channels; ++c) {
      const auto centred = S::load(rows + c * kTile) - mean;
      squares += centred * centred;
    }
    for (int lane = 0; lane < S::kLanes; ++lane)
      gain[lane] = 1 / std::sqrt(squares[lane] / norm.channels + norm.eps);
    for (int64_t c = 0; c < norm.channels; ++c) {
      const auto standard = (S::load(rows + c * kTile) - mean) * gain;
      S::store(rows + c * kTile, standard * norm.weight[c] + norm.bias[c]);
    }
  }
}

struct Layer {
  const float *weights, *bias;
  int64_t inputs, outputs;

  Layer(const Tensor& matrix, const Tensor& biases, int64_t inputs) : inputs(inputs) {
    check_matrix(matrix);
    outputs = matrix.size(0);
    STD_TORCH_CHECK(matrix.size(1) == inputs && outputs % kMultiple == 0,
                    "weights must fit their inputs");
    weights = static_cast<const float*>(matrix.data_ptr());
    bias = per_channel(biases, outputs);
  }
};

// From [inputs, kTile] to [outputs, kTile], each vector by way of finish(vector, output).
template <class S, class Finish>
ALWAYS_INLINE inline void apply(const Layer layer, const float* from, float* to, Finish finish) {
  constexpr int kOutputs = S::kLanes == 16 ? 8 : 4;  // AVX-512 has twice the registers
  for (int row = 0; row < kTile; row += kVectors * S::kLanes)
    for (int64_t first = 0; first < layer.outputs; first += kOutputs) {
      typename S::Vec sums[kOutputs][kVectors] = {};
      const float* weights = layer.weights + first * layer.inputs;
      for (int64_t k = 0; k < layer.inputs; ++k) {
        typename S::Vec x[kVectors];
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) x[v] = S::load(from + k * kTile + row + v * S::kLanes);
#pragma GCC unroll 8
        for (int n = 0; n < kOutputs; ++n)
#pragma GCC unroll 3
          for (int v = 0; v < kVectors; ++v) sums[n][v] += x[v] * weights[n * layer.inputs + k];
      }
#pragma GCC unroll 8
      for (int n = 0; n < kOutputs; ++n)
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v)
          S::store(to + (first + n) * kTile + row + v * S::kLanes,
                   sums[n][v] + layer.bias[first + n]);
    }
  for (int64_t n = 0; n < layer.outputs; ++n)
    for (float* at = to + n * kTile; at < to + (n + 1) * kTile; at += S::kLanes)
      S::store(at, finish(S::load(at), n));
}

Tensor convnext_mlp(Tensor input, Tensor residual, Tensor norm_weight, Tensor norm_bias,
                    Tensor first_weights, Tensor first_bias, Tensor second_weights,
                    Tensor second_bias, Tensor scale, double eps) {
  check_matrix(input);
  check_matrix(residual);
  const int64_t rows = input.size(0), channels = input.size(1);
  const Layer first(first_weights, first_bias, channels);
  const Layer second(second_weights, second_bias, first.outputs);
  STD_TORCH_CHECK(
      residual.size(0) == rows && residual.size(1) == channels && second.outputs == channels,
      "the input, the residual and the output must have one shape");
  const Norm norm{per_channel(norm_weight, channels), per_channel(norm_bias, channels), channels,
                  float(eps)};
  const Tensor output = torch::stable::empty_like(input);
  const float* gain = per_channel(scale, channels);
  const auto* from = static_cast<const float*>(input.data_ptr());
  const auto* stream = static_cast<const float*>(residual.data_ptr());
  float* to = output.mutable_data_ptr<float>();
  const Isa isa = choose_isa();
  for_each_task<Scratch<float>>((rows + kTile - 1) / kTile, [&](int64_t task, auto& scratch) {
    const int64_t start = task * kTile * channels;
    const int count = std::min<int64_t>(kTile, rows - task * kTile);
    float* narrow = scratch.get((channels + first.outputs) * kTile);
    float* wide = narrow + channels * kTile;
    if (count < kTile) std::fill(narrow, wide, 0.0f);
    copy_matrix<float, float>(isa, {from + start, channels, 1}, {narrow, 1, kTile}, count,
                              channels);
    with_simd(isa, [=](auto bytes) ALWAYS_INLINE {
      using S = Simd<float, decltype(bytes)::value>;
      normalise<S>(norm, narrow);
      apply<S>(first, narrow, wide, [](auto x, int64_t) ALWAYS_INLINE { return gelu<S>(x); });
      apply<S>(second, wide, narrow, [=](auto x, int64_t n) ALWAYS_INLINE { return x * gain[n]; });
    });
    copy_matrix<float, float>(isa, {narrow, 1, kTile}, {to + start, channels, 1}, count, channels);
    for (int64_t k = start; k < start + count * channels; ++k) to[k] += stream[k];
  });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) { m.impl("convnext_mlp", TORCH_BOX(&convnext_mlp)); }

}  // namespace iou_d2
