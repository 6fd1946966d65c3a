// A 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016), which needs a quarter of the
// multiplications. A task takes a batch of tiles through all three steps while they are in cache.
#include "simd.h"
#include "tasks.h"

namespace iou_d2 {
namespace {

constexpr int kPanel = 16;    // output channels that lie together in the packed weights
constexpr int kColumns = 64;  // output channels between two output transforms
constexpr int kRows = 6;      // tiles in the matrix product's registers
constexpr int kMaxTiles = 8 * kRows;

struct Convolution {
  const float *input, *weights, *bias;
  float* output;
  int64_t height, width, channels, filters;
  bool relu;

  int64_t across() const { return (width + 3) / 4; }
  int64_t down() const { return (height + 3) / 4; }
};

// The top left output cell of a tile.
struct Place {
  int64_t image, y, x;
  Place(const Convolution& c, int64_t tile)
      : image(tile / (c.across() * c.down())),
        y(tile / c.across() % c.down() * 4),
        x(tile % c.across() * 4) {}
};

// In place, on six values `step` apart.
template <class Vec>
ALWAYS_INLINE inline void transform_input(Vec* d, int step) {
  const Vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step];
  const Vec a = d4 - 4.0f * d2, b = d3 - 4.0f * d1, c = d4 - d2, e = 2.0f * (d3 - d1);
  d[0] = 4.0f * d0 - 5.0f * d2 + d4;
  d[step] = a + b;
  d[2 * step] = a - b;
  d[3 * step] = c + e;
  d[4 * step] = c - e;
  d[5 * step] += 4.0f * d1 - 5.0f * d3;
}

// In place: six values `step` apart become the first four.
template <class Vec>
ALWAYS_INLINE inline void transform_output(Vec* m, int step) {
  const Vec a = m[step] + m[2 * step], b = m[step] - m[2 * step];
  const Vec c = m[3 * step] + m[4 * step], e = m[3 * step] - m[4 * step];
  m[0] += a + c;
  m[step] = b + 2.0f * e;
  m[2 * step] = a + 4.0f * c;
  m[3 * step] = b + 8.0f * e + m[5 * step];
}

// Writes one tile's channels to to[position * plane].
template <class S>
ALWAYS_INLINE inline void read_tile(const Convolution& c, Place place, float* to, int64_t plane) {
  const float* cells[36];
  for (int k = 0; k < 36; ++k) {
    const int64_t y = place.y + k / 6 - 1, x = place.x + k % 6 - 1;
    const bool inside = y >= 0 && y < c.height && x >= 0 && x < c.width;
    cells[k] = inside ? c.input + ((place.image * c.height + y) * c.width + x) * c.channels : nullptr;
  }
  for (int64_t channel = 0; channel < c.channels; channel += S::kLanes) {
    typename S::Vec d[36];
#pragma GCC unroll 36
    for (int k = 0; k < 36; ++k) d[k] = cells[k] ? S::load(cells[k] + channel) : typename S::Vec{};
#pragma GCC unroll 6
    for (int k = 0; k < 6; ++k) transform_input(d + k, 6);
#pragma GCC unroll 6
    for (int k = 0; k < 6; ++k) transform_input(d + 6 * k, 1);
#pragma GCC unroll 36
    for (int k = 0; k < 36; ++k) S::store(to + k * plane + channel, d[k]);
  }
}

// [tiles, channels] x kColumns filters of packed weights -> [tiles, kColumns].
template <class S>
ALWAYS_INLINE inline void multiply(const float* tiles, int count, int64_t channels,
                                   const float* weights, float* products) {
  constexpr int n = S::kLanes, vectors = n == 16 ? 4 : 2;
  for (int column = 0; column < kColumns; column += vectors * n)
    for (int row = 0; row < count; row += kRows) {
      typename S::Vec sums[kRows][vectors] = {};
      const float* panel = weights + column / kPanel * channels * kPanel + column % kPanel;
      const float* first = tiles + row * channels;
#pragma GCC unroll 2
      for (int64_t k = 0; k < channels; ++k) {
        typename S::Vec w[vectors];
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v)
          w[v] = S::load(panel + (v * n / kPanel * channels + k) * kPanel + v * n % kPanel);
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
          for (int v = 0; v < vectors; ++v) sums[r][v] += first[r * channels + k] * w[v];
      }
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v)
          S::store(products + (row + r) * kColumns + column + v * n, sums[r][v]);
    }
}

// Reads one tile's kColumns products from from[position * plane].
template <class S>
ALWAYS_INLINE inline void write_tile(const Convolution& c, Place place, int64_t filter,
                                     const float* from, int64_t plane) {
  const int rows = std::min<int64_t>(4, c.height - place.y);
  const int columns = std::min<int64_t>(4, c.width - place.x);
  float* corner = c.output + ((place.image * c.height + place.y) * c.width + place.x) * c.filters;
  for (int lane = 0; lane < kColumns; lane += S::kLanes) {
    typename S::Vec m[36];
#pragma GCC unroll 36
    for (int k = 0; k < 36; ++k) m[k] = S::load(from + k * plane + lane);
#pragma GCC unroll 6
    for (int k = 0; k < 6; ++k) transform_output(m + k, 6);
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) transform_output(m + 6 * k, 1);
    const typename S::Vec bias = S::load(c.bias + filter + lane);
    for (int y = 0; y < rows; ++y)
      for (int x = 0; x < columns; ++x) {
        const auto value = m[6 * y + x] + bias;
        S::store(corner + (y * c.width + x) * c.filters + filter + lane,
                 c.relu ? (value + S::abs(value)) * 0.5f : value);
      }
  }
}

void convolve(const Convolution& c, int64_t images) {
  const Isa isa = choose_isa();
  // Batches of equal size, as many for each thread.
  const int64_t tiles = images * c.across() * c.down(), threads = torch::stable::get_num_threads();
  const int64_t wanted = (tiles + kMaxTiles * threads - 1) / (kMaxTiles * threads) * threads;
  const int batch = (tiles + wanted * kRows - 1) / (wanted * kRows) * kRows;
  // The extra cache line keeps the 36 positions of a tile from sharing one cache set.
  const int64_t in_plane = batch * c.channels + 16, out_plane = batch * kColumns + 16;
  for_each_task<Scratch<float>>((tiles + batch - 1) / batch, [&](int64_t task, auto& scratch) {
    float* inputs = scratch.get(36 * (in_plane + out_plane));
    float* products = inputs + 36 * in_plane;
    const int64_t first = task * batch;
    const int count = std::min<int64_t>(batch, tiles - first);
    if (count % kRows) std::fill_n(inputs, 36 * in_plane, 0.0f);
    with_simd(isa, [=](auto bytes) ALWAYS_INLINE {
      using S = Simd<float, decltype(bytes)::value>;
      for (int t = 0; t < count; ++t)
        read_tile<S>(c, Place(c, first + t), inputs + t * c.channels, in_plane);
      for (int64_t filter = 0; filter < c.filters; filter += kColumns) {
        for (int k = 0; k < 36; ++k)
          multiply<S>(inputs + k * in_plane, count, c.channels,
                      c.weights + (filter * 36 + k * kColumns) * c.channels,
                      products + k * out_plane);
        for (int t = 0; t < count; ++t)
          write_tile<S>(c, Place(c, first + t), filter, products + t * kColumns, out_plane);
      }
    });
  });
}

// [N, H, W, C] -> [N, H, W, K]. The weights are [K / 64, 36, 4, C, 16], as ops/convolution.py packs.
Tensor winograd_conv(Tensor input, Tensor weights, Tensor bias, bool relu) {
  for (const Tensor& x : {input, weights, bias})
    STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float && x.is_contiguous() && x.numel() > 0,
                    "the tensors must be float32, contiguous and not empty");
  STD_TORCH_CHECK(input.dim() == 4 && input.size(3) % 16 == 0 && bias.numel() % kColumns == 0 &&
                      weights.numel() == 36 * input.size(3) * bias.numel(),
                  "channels must be a multiple of 16, filters one of 64, and the weights fit both");
  const Tensor output =
      torch::stable::new_empty(input, {input.size(0), input.size(1), input.size(2), bias.numel()});
  convolve({input.const_data_ptr<float>(), weights.const_data_ptr<float>(),
            bias.const_data_ptr<float>(), output.mutable_data_ptr<float>(), input.size(1),
            input.size(2), input.size(3), bias.numel(), relu},
           input.size(0));
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) { m.impl("winograd_conv", TORCH_BOX(&winograd_conv)); }

}  // namespace iou_d2
