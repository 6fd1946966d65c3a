// Pooling from maps of a few channels, such as images. Blocks of channels would be mostly padding
// there, so vectors run along the rows instead. Maps are read in place, in any layout.
#pragma once

#include "pooling_plan.h"

namespace iou_d2 {

constexpr int kNarrowChannels = 4;

// sums[i] = the weighted sum over the bin's rows of map[row][i * step].
template <class T, class Real>
ALWAYS_INLINE inline void sum_rows(const T* map, int64_t row_stride, int64_t step, int64_t count,
                                   Bin rows, const Real* weights, Real* __restrict sums) {
  std::fill_n(sums, count, 0);
  for (int y = rows.begin; y < rows.end; ++y) {
    const Real weight = weights[rows.offset + y - rows.begin];
    const T* __restrict from = map + y * row_stride;
    if (step == 1)
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * Real(from[i]);
    else
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * Real(from[i * step]);
  }
}

// Writes one box's [channels, height, width] to `out`. `map` is the first cell of its image.
template <class T, class Real, class Out>
void pool_narrow_box(const Plan<Real>& plan, const Box& box, const T* map, int64_t channel_stride,
                     int64_t row_stride, int64_t column_stride, Out* out, Scratch<Real>& scratch) {
  using Cell = Simd<Real, kNarrowChannels * sizeof(Real)>;
  const int channels = plan.channels, height = plan.height, width = plan.width;
  const Span across = box.window.columns;
  const int64_t columns = across.size();
  if (columns == 0) return void(std::fill_n(out, channels * height * width, Out(0)));

  // The strip is [columns, channels]. A cell is loaded whole, so the last one needs padding.
  Real* strip = scratch.get(columns * (channels + 1) + kNarrowChannels);
  Real* plane = strip + columns * channels + kNarrowChannels;
  std::fill_n(plane - kNarrowChannels, kNarrowChannels, 0);
  const bool interleaved = column_stride == channels && (channel_stride == 1 || channels == 1);
  const Real* weights = plan.weights.data();
  map += across.begin * column_stride;
  with_simd(plan.isa, [=](auto) ALWAYS_INLINE {
    for (int row = 0; row < height; ++row) {
      const Bin rows = box.rows[row];
      if (interleaved) sum_rows(map, row_stride, 1, columns * channels, rows, weights, strip);
      for (int c = 0; c < channels && !interleaved; ++c) {
        sum_rows(map + c * channel_stride, row_stride, column_stride, columns, rows, weights, plane);
        for (int64_t x = 0; x < columns; ++x) strip[x * channels + c] = plane[x];
      }
      for (int column = 0; column < width; ++column) {
        const Bin bin = box.columns[column];
        typename Cell::Vec sum = {};
        for (int x = bin.begin; x < bin.end; ++x)
          sum += weights[bin.offset + x - bin.begin] *
                 Cell::load(strip + int64_t(x - across.begin) * channels);
        for (int c = 0; c < channels; ++c) out[(c * height + row) * width + column] = Out(sum[c]);
      }
    }
  });
}

}  // namespace iou_d2
