// Pooling and its two gradients on a GPU. `plan_boxes` writes each box's weights once, and the
// other kernels read them. None adds with atomics, so all give the same bits on every run.
#pragma once

#include "../pooling_axis.h"
#include "launch.h"

namespace iou_d2 {

constexpr int kMaxLevels = 8;

template <class T>
struct Map {
  T* data;
  int64_t image, channel, row, column;  // strides
  int rows, columns;
  double scale;

  __device__ T& at(int64_t n, int64_t c, int y, int x) const {
    return data[n * image + c * channel + y * row + x * column];
  }
};

template <class T>
struct Pyramid {
  Map<T> maps[kMaxLevels];
  int levels;
  int64_t images, channels;
};

// A box with a bad index or level has an empty window, so that nothing is read for it.
struct Placement {
  int level, image;
  Span rows, columns;
};

// One side of one box. Neighbouring bins share at most two cells, so a bin's weight for a cell
// has a place of its own at cell + 2 * bin.
template <class Real>
struct Side {
  Span* spans;
  Real* weights;
  Slopes<Real>* slopes;

  __device__ Real& weight(int bin, int cell) const { return weights[cell + 2 * bin]; }
  __device__ Slopes<Real>& slope(int bin, int cell) const { return slopes[cell + 2 * bin]; }
};

template <class Real>
struct DevicePlan {
  Placement* placements;
  Span* spans;
  Real* weights;
  Slopes<Real>* slopes;  // null unless the box gradient is wanted
  int64_t boxes, row_places, column_places;
  int height, width;

  __device__ Side<Real> side(int64_t box, bool vertical) const {
    const int64_t first = box * (row_places + column_places) + (vertical ? 0 : row_places);
    return {spans + box * (height + width) + (vertical ? 0 : height), weights + first,
            slopes ? slopes + first : nullptr};
  }
};

// A thread for each bin of each side of each box.
template <class T, class Real>
__global__ void plan_boxes(Pyramid<const T> pyramid, DevicePlan<Real> plan, const Real* rois,
                           const int64_t* levels, int sampling_ratio, bool aligned) {
  const int64_t task = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t box = task / (plan.height + plan.width);
  if (box >= plan.boxes) return;
  const Real* roi = rois + 5 * box;
  const bool known = roi[0] >= 0 && roi[0] < pyramid.images && roi[0] == std::floor(roi[0]) &&
                     levels[box] >= 0 && levels[box] < pyramid.levels;
  const int position = task % (plan.height + plan.width), level = known ? levels[box] : 0;
  const bool vertical = position < plan.height;
  const int bin = vertical ? position : position - plan.height;
  const int bins = vertical ? plan.height : plan.width;
  const Map<const T>& map = pyramid.maps[level];
  const Axis axis(roi[1 + vertical], roi[3 + vertical], map.scale, bins,
                  known ? (vertical ? map.rows : map.columns) : 0, sampling_ratio, aligned);

  const Side<Real> side = plan.side(box, vertical);
  const Span span = side.spans[bin] = axis.span(bin);
  for (int cell = span.begin; cell < span.end; ++cell) {
    side.weight(bin, cell) = axis.weight(bin, cell);
    if (!side.slopes) continue;
    const Slopes<double> slopes = axis.slopes(bin, cell);
    side.slope(bin, cell) = {Real(slopes.low), Real(slopes.high)};
  }
  if (bin > 0) return;
  Span whole;
  for (int other = 0; other < bins; ++other) whole = join(whole, axis.span(other));
  Placement& placement = plan.placements[box];
  (vertical ? placement.rows : placement.columns) = whole;
  if (vertical) placement.level = level, placement.image = known ? int(roi[0]) : 0;
}

constexpr int kTileChannels = 64, kTileBins = 49;

// A block for each box and 64 channels. Neighbouring threads read neighbouring memory in either
// layout, and a tile in shared memory lets them write neighbouring outputs too.
template <class T, class Real>
__global__ void pool_boxes(Pyramid<const T> pyramid, DevicePlan<Real> plan, T* output) {
  __shared__ Real tile[kTileChannels][kTileBins];
  const int64_t chunks = (pyramid.channels + kTileChannels - 1) / kTileChannels;
  const int64_t box = blockIdx.x / chunks, first = blockIdx.x % chunks * kTileChannels;
  const int channels =
      pyramid.channels - first < kTileChannels ? pyramid.channels - first : kTileChannels;
  const Placement placement = plan.placements[box];
  const Map<const T> map = pyramid.maps[placement.level];
  const Side<Real> rows = plan.side(box, true), columns = plan.side(box, false);
  const int all_bins = plan.height * plan.width;

  for (int done = 0; done < all_bins; done += kTileBins) {
    const int bins = all_bins - done < kTileBins ? all_bins - done : kTileBins;
    for (int item = threadIdx.x; item < channels * bins; item += kThreads) {
      const int c = map.channel == 1 ? item % channels : item / bins;
      const int bin = map.channel == 1 ? item / channels : item % bins;
      const int p = (done + bin) / plan.width, q = (done + bin) % plan.width;
      const Span down = rows.spans[p], across = columns.spans[q];
      Real sum = 0;
      for (int y = down.begin; y < down.end; ++y) {
        Real line = 0;
        for (int x = across.begin; x < across.end; ++x)
          line += columns.weight(q, x) * Real(map.at(placement.image, first + c, y, x));
        sum += rows.weight(p, y) * line;
      }
      tile[c][bin] = sum;
    }
    __syncthreads();
    for (int item = threadIdx.x; item < channels * bins; item += kThreads)
      output[(box * pyramid.channels + first + item / bins) * all_bins + done + item % bins] =
          T(tile[item / bins][item % bins]);
    __syncthreads();
  }
}

// A block of the feature gradient owns 4 x 4 cells and 128 channels: 16 threads a cell.
constexpr int kPatch = 4, kCellThreads = kThreads / (kPatch * kPatch), kChannelsEach = 8;
constexpr int kPatchChannels = kCellThreads * kChannelsEach;

C10_HOST_DEVICE inline int64_t patches(int cells) { return (cells + kPatch - 1) / kPatch; }

template <class T>
C10_HOST_DEVICE int64_t blocks_of_level(const Pyramid<T>& pyramid, int level) {
  return pyramid.images * patches(pyramid.maps[level].rows) * patches(pyramid.maps[level].columns) *
         ((pyramid.channels + kPatchChannels - 1) / kPatchChannels);
}

// Each cell gathers from the boxes over it, in their order. `grad` is [R, bins, C].
template <class T, class Real>
__global__ void gather_feature_grad(Pyramid<T> pyramid, DevicePlan<Real> plan, const T* grad) {
  __shared__ unsigned hits[kThreads / 32];
  int64_t rest = blockIdx.x;
  int level = 0;
  while (rest >= blocks_of_level(pyramid, level)) rest -= blocks_of_level(pyramid, level++);
  const Map<T> map = pyramid.maps[level];
  const int left = rest % patches(map.columns) * kPatch;
  rest /= patches(map.columns);
  const int top = rest % patches(map.rows) * kPatch;
  rest /= patches(map.rows);
  const int image = rest % pyramid.images, cell = threadIdx.x / kCellThreads;
  const int y = top + cell / kPatch, x = left + cell % kPatch;
  const int64_t first = rest / pyramid.images * kPatchChannels + threadIdx.x % kCellThreads;

  Real sums[kChannelsEach] = {};
  for (int64_t start = 0; start < plan.boxes; start += kThreads) {
    if (threadIdx.x < kThreads / 32) hits[threadIdx.x] = 0;
    __syncthreads();
    if (start + threadIdx.x < plan.boxes) {
      const Placement box = plan.placements[start + threadIdx.x];
      if (box.level == level && box.image == image && box.rows.meets({top, top + kPatch}) &&
          box.columns.meets({left, left + kPatch}))
        atomicOr(&hits[threadIdx.x / 32], 1u << threadIdx.x % 32);
    }
    __syncthreads();
    for (int word = 0; word < kThreads / 32; ++word)
      for (unsigned bits = hits[word]; bits; bits &= bits - 1) {
        const int64_t box = start + 32 * word + __ffs(bits) - 1;
        const Side<Real> rows = plan.side(box, true), columns = plan.side(box, false);
        for (int p = 0; p < plan.height; ++p) {
          if (!rows.spans[p].meets({y, y + 1})) continue;
          for (int q = 0; q < plan.width; ++q) {
            if (!columns.spans[q].meets({x, x + 1})) continue;
            const Real weight = rows.weight(p, y) * columns.weight(q, x);
            const T* bin = grad + ((box * plan.height + p) * plan.width + q) * pyramid.channels;
            for (int k = 0; k < kChannelsEach; ++k)
              if (first + k * kCellThreads < pyramid.channels)
                sums[k] += weight * Real(bin[first + k * kCellThreads]);
          }
        }
      }
    __syncthreads();
  }
  for (int k = 0; k < kChannelsEach; ++k)
    if (y < map.rows && x < map.columns && first + k * kCellThreads < pyramid.channels)
      map.at(image, first + k * kCellThreads, y, x) = T(sums[k]);
}

// A block for each box. `grad` is [R, bins, C], and `result` [R, 5].
template <class T, class Real>
__global__ void differentiate_boxes(Pyramid<const T> pyramid, DevicePlan<Real> plan, const T* grad,
                                    Real* result) {
  __shared__ Real edges[4][kThreads];
  const int64_t box = blockIdx.x, bins = plan.height * plan.width, channels = pyramid.channels;
  const Placement placement = plan.placements[box];
  const Map<const T> map = pyramid.maps[placement.level];
  const Side<Real> rows = plan.side(box, true), columns = plan.side(box, false);
  Real sums[4] = {};
  for (int64_t item = threadIdx.x; item < bins * channels; item += kThreads) {
    const int64_t c = map.channel == 1 ? item % channels : item / bins;
    const int bin = map.channel == 1 ? item / channels : item % bins;
    const int p = bin / plan.width, q = bin % plan.width;
    const Real incoming = Real(grad[(box * bins + bin) * channels + c]);
    const Span down = rows.spans[p], across = columns.spans[q];
    for (int y = down.begin; y < down.end; ++y)
      for (int x = across.begin; x < across.end; ++x) {
        const Real value = incoming * Real(map.at(placement.image, c, y, x));
        sums[0] += value * rows.weight(p, y) * columns.slope(q, x).low;
        sums[1] += value * columns.weight(q, x) * rows.slope(p, y).low;
        sums[2] += value * rows.weight(p, y) * columns.slope(q, x).high;
        sums[3] += value * columns.weight(q, x) * rows.slope(p, y).high;
      }
  }
  for (int edge = 0; edge < 4; ++edge) edges[edge][threadIdx.x] = sums[edge];
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    for (int edge = 0; edge < 4 && threadIdx.x < half; ++edge)
      edges[edge][threadIdx.x] += edges[edge][threadIdx.x + half];
  }
  if (threadIdx.x > 0) return;
  result[5 * box] = 0;
  for (int edge = 0; edge < 4; ++edge) result[5 * box + 1 + edge] = edges[edge][0];
}

}  // namespace iou_d2
