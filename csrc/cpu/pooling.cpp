// Pooling and its two gradients on the CPU: layouts, threads and registration.
#include "pooling_kernels.h"
#include "pooling_narrow.h"

namespace iou_d2 {
namespace {

// Selects the functions of this file, for features of type T.
template <class T>
struct Of {};

template <class T>
struct Workspace {
  Scratch<T> staged;
  Scratch<Sum<T>> tile, strip, band;
};

// A range of channels. The last block of a map is padded with zeros in scratch memory.
struct Channels {
  int64_t first;
  int count;
  int64_t padded() const { return (count + kBlock - 1) / kBlock * kBlock; }
};

Channels block_at(int64_t first, int64_t channels) {
  return {first, int(std::min<int64_t>(kBlock, channels - first))};
}

// A 4-d tensor's pointer and strides, read once: each access through the stable ABI is a call.
template <class T>
struct View {
  T* data;
  int64_t image, channel, row, column;

  explicit View(const Tensor& t)
      : data(static_cast<T*>(t.data_ptr())),
        image(t.stride(0)),
        channel(t.stride(1)),
        row(t.stride(2)),
        column(t.stride(3)) {}

  Strided<T> line(int64_t n, int64_t c, int y = 0, int x = 0) const {
    return {data + n * image + c * channel + y * row + x * column, column, channel};
  }
};

// Copies a window into channels-last scratch memory.
template <class T>
Cells<const T> stage(Isa isa, const View<const T>& map, int64_t image, Window window,
                     Channels channels, Scratch<T>& scratch) {
  const int columns = window.columns.size();
  const Cells<T> cells{scratch.get(window.area() * kBlock), window, int64_t(columns) * kBlock,
                       kBlock};
  if (channels.count < kBlock) std::fill_n(cells.data, window.area() * kBlock, T(0));
  for (int y = window.rows.begin; y < window.rows.end; ++y)
    copy_matrix<T, T>(isa, map.line(image, channels.first, y, window.columns.begin),
                      {cells.at(y, window.columns.begin), kBlock, 1}, columns, channels.count);
  return {cells.data, window, cells.row_stride, kBlock};
}

// Vector transposes need 16 columns.
Window widened(Window window, int map_width) {
  window.columns.end = std::min(map_width, std::max(window.columns.end, window.columns.begin + 16));
  window.columns.begin = std::max(0, std::min(window.columns.begin, window.columns.end - 16));
  return window;
}

// Calls visit(box, cells, channels, workspace) so as to cover each box and channel once.
// Channels-last maps are read in place. Others are staged a block of channels at a time: one
// window for all of a map's boxes or, where that moves less memory, one for each box.
template <class T, class Visit>
void read_boxes(const PoolingArguments& arguments, const Plan<Sum<T>>& plan, const Visit& visit) {
  struct Task {
    BoxRun boxes;
    Window window;
    Channels channels;
    bool in_place;
  };
  const std::vector<View<const T>> maps(arguments.features.begin(), arguments.features.end());
  std::vector<Task> tasks;
  for (const Box* next = plan.boxes.data(); next != plan.boxes.data() + plan.boxes.size();) {
    const BoxRun run = plan.on_map(next->level, next->image);
    const int map_width = arguments.features[next->level].size(3);
    const bool in_place = maps[next->level].channel == 1 && plan.channels % kBlock == 0;
    next = run.last;

    Window whole;
    int64_t separate_area = 0;
    for (const Box& box : run) {
      whole = {join(whole.rows, box.window.rows), join(whole.columns, box.window.columns)};
      separate_area += widened(box.window, map_width).area();
    }
    const auto add_staged = [&](BoxRun boxes, Window window) {
      for (int64_t first = 0; first < plan.channels; first += kBlock)
        tasks.push_back({boxes, widened(window, map_width), block_at(first, plan.channels), false});
    };
    if (in_place) {
      const int64_t chunk = std::clamp<int64_t>(plan.boxes.size() / 64, 1, 16);
      for (const Box* box = run.first; box != run.last; box = tasks.back().boxes.last)
        tasks.push_back({{box, box + std::min<int64_t>(chunk, run.last - box)},
                         whole,
                         {0, int(plan.channels)},
                         true});
    } else if (whole.area() < 2 * separate_area) {  // long rows stream about twice as fast
      add_staged(run, whole);
    } else {
      for (const Box& box : run) add_staged({&box, &box + 1}, box.window);
    }
  }

  for_each_task<Workspace<T>>(tasks.size(), [&](int64_t index, Workspace<T>& workspace) {
    const auto& [boxes, window, channels, in_place] = tasks[index];
    const View<const T>& map = maps[boxes.first->level];
    const int64_t image = boxes.first->image;
    const Cells<const T> cells =
        in_place ? Cells<const T>{map.line(image, 0, window.rows.begin, window.columns.begin).data,
                                  window, map.row, map.column}
                 : stage(plan.isa, map, image, window, channels, workspace.staged);
    for (const Box& box : boxes) visit(box, cells, channels, workspace);
  });
}

template <class T>
const Sum<T>* gradient_tile(const Plan<Sum<T>>& plan, const View<const T>& grad, const Box& box,
                            Channels channels, Workspace<T>& workspace) {
  const int bins = plan.height * plan.width;
  Sum<T>* tile = workspace.tile.get(bins * channels.padded());
  if (channels.count % kBlock) std::fill_n(tile, bins * channels.padded(), 0);
  copy_matrix<T, Sum<T>>(plan.isa, grad.line(box.index, channels.first),
                         {tile, channels.padded(), 1}, bins, channels.count);
  return tile;
}

Tensor empty_output(const PoolingArguments& arguments, const Tensor& like) {
  const Tensor output = torch::stable::new_empty(
      like, {arguments.rois.size(0), arguments.channels(), arguments.height, arguments.width});
  prefer_huge_pages(output);
  return output;
}

// The output has the type Out, which is that of `like`.
template <class T, class Out>
Tensor pool_narrow(const PoolingArguments& arguments, const Tensor& like) {
  using Real = Sum<T>;
  const Plan<Real> plan(arguments, false);
  const Tensor output = empty_output(arguments, like);
  const View<Out> out(output);
  const std::vector<View<const T>> maps(arguments.features.begin(), arguments.features.end());
  for_each_task<Scratch<Real>>(plan.boxes.size(), [&](int64_t index, Scratch<Real>& scratch) {
    const Box& box = plan.boxes[index];
    const View<const T>& map = maps[box.level];
    pool_narrow_box(plan, box, map.line(box.image, 0).data, map.channel, map.row, map.column,
                    out.line(box.index, 0).data, scratch);
  });
  return output;
}

// An image's bytes pool to float32, so that a large one is never converted whole.
Tensor pool_bytes(Tensor image, Tensor rois, double scale, int64_t height, int64_t width,
                  bool aligned) {
  const std::vector<Tensor> features{image};
  const std::vector<double> scales{scale};
  STD_TORCH_CHECK(rois.dim() == 2, "rois must be [R, 5]");
  const Tensor levels = torch::stable::new_zeros(rois, {rois.size(0)}, ScalarType::Long);
  const PoolingArguments arguments{features, rois, levels, scales, height, width, kExact, aligned};
  arguments.check();
  STD_TORCH_CHECK(arguments.dtype() == ScalarType::Byte && arguments.channels() <= kNarrowChannels,
                  "the image must be uint8 with at most ", kNarrowChannels, " channels");
  return pool_narrow<uint8_t, float>(arguments, rois);
}

template <class T>
Tensor pool(Of<T>, const PoolingArguments& arguments) {
  if (arguments.channels() <= kNarrowChannels)
    return pool_narrow<T, T>(arguments, arguments.features[0]);
  const Plan<Sum<T>> plan(arguments, false);
  const Tensor output = empty_output(arguments, arguments.features[0]);
  const View<T> out(output);
  const int bins = plan.height * plan.width;
  read_boxes<T>(
      arguments, plan,
      [&](const Box& box, Cells<const T> cells, Channels channels, Workspace<T>& workspace) {
        Sum<T>* tile = workspace.tile.get(bins * channels.padded());
        pool_box(plan, box, cells, channels.padded(), tile, workspace.strip);
        copy_matrix<Sum<T>, T>(plan.isa, {tile, channels.padded(), 1},
                               out.line(box.index, channels.first), bins, channels.count);
      });
  return output;
}

template <class T>
Tensor box_grad(Of<T>, const Tensor& grad_tensor, const PoolingArguments& arguments) {
  using Real = Sum<T>;
  const Plan<Real> plan(arguments, true);
  const View<const T> grad(grad_tensor);
  const int64_t count = plan.boxes.size(), blocks = (plan.channels + kBlock - 1) / kBlock;
  std::vector<std::array<Real, 4>> parts(count * blocks);
  read_boxes<T>(
      arguments, plan,
      [&](const Box& box, Cells<const T> cells, Channels channels, Workspace<T>& workspace) {
        parts[box.index * blocks + channels.first / kBlock] =
            differentiate_box(plan, box, cells, channels.padded(),
                              gradient_tile(plan, grad, box, channels, workspace));
      });
  const Tensor result = torch::stable::new_zeros(arguments.rois, {count, 5});
  Real* sums = result.mutable_data_ptr<Real>();
  for (int64_t part = 0; part < count * blocks; ++part)
    for (int edge = 0; edge < 4; ++edge) sums[part / blocks * 5 + 1 + edge] += parts[part][edge];
  return result;
}

// Each task owns a band of rows and a block of channels. It adds its boxes up in a fixed order,
// in full precision, and writes the band once: no atomics, and no separate pass to clear it.
template <class T>
std::vector<Tensor> feature_grad(Of<T>, const Tensor& grad_tensor,
                                 const PoolingArguments& arguments) {
  using Real = Sum<T>;
  constexpr int kBandRows = 16;
  struct Task {
    int64_t level, image;
    Window band;
    Channels channels;
  };
  const Plan<Real> plan(arguments, false);
  const View<const T> grad(grad_tensor);
  std::vector<Tensor> results;
  std::vector<Task> tasks;
  for (const Tensor& map : arguments.features) {
    const int rows = map.size(2), columns = map.size(3);
    for (int64_t image = 0; image < map.size(0) && columns > 0; ++image)
      for (int64_t first = 0; first < plan.channels; first += kBlock)
        for (int top = 0; top < rows; top += kBandRows)
          tasks.push_back({int64_t(results.size()),
                           image,
                           {{top, std::min(top + kBandRows, rows)}, {0, columns}},
                           block_at(first, plan.channels)});
    results.push_back(empty_gradient(map));
    prefer_huge_pages(results.back());
  }
  const std::vector<View<T>> maps(results.begin(), results.end());

  for_each_task<Workspace<T>>(tasks.size(), [&](int64_t index, Workspace<T>& workspace) {
    const auto& [level, image, band, channels] = tasks[index];
    const int columns = band.columns.size();
    const Cells<Real> sums{workspace.band.get(band.area() * kBlock), band,
                           int64_t(columns) * kBlock, kBlock};
    std::fill_n(sums.data, band.area() * kBlock, 0);
    for (const Box& box : plan.on_map(level, image))
      if (box.window.rows.meets(band.rows))
        spread_box(plan, box, sums, gradient_tile(plan, grad, box, channels, workspace),
                   workspace.strip);
    for (int y = band.rows.begin; y < band.rows.end; ++y)
      copy_matrix<Real, T>(plan.isa, {sums.at(y, 0), kBlock, 1},
                           maps[level].line(image, channels.first, y), columns, channels.count);
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(iou_d2, CPU, m) {
  PoolingOperators<Of>::add_to(m);
  m.impl("pool_bytes", TORCH_BOX(&pool_bytes));
}

}  // namespace iou_d2
