// Threads and memory for the CPU kernels.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>

#include "../tensors.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace iou_d2 {

// Uninitialised working memory on a cache-line boundary, kept from one task to the next.
template <class T>
class Scratch {
 public:
  T* get(size_t count) {
    if (count > capacity_) {
      bytes_.reset();
      bytes_.reset(new char[count * sizeof(T) + 64]);
      capacity_ = count;
    }
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(bytes_.get()) + 63) & ~uintptr_t(63));
  }

 private:
  std::unique_ptr<char[]> bytes_;
  size_t capacity_ = 0;
};

// Calls run(task, state) for each task, with one State a thread. Tasks differ in cost, so threads
// take the next when free. No two tasks write the same memory, so the order changes no bit.
template <class State, class Run>
void for_each_task(int64_t count, const Run& run) {
  std::atomic<int64_t> next{0};
  const int64_t threads = std::min<int64_t>(count, torch::stable::get_num_threads());
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    State state;
    for (int64_t task; (task = next++) < count;) run(task, state);
  });
}

// Faulting in a large new tensor 4 KiB at a time takes longer than pooling into it.
inline void prefer_huge_pages(const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  const auto data = reinterpret_cast<uintptr_t>(tensor.data_ptr());
  const uintptr_t begin = (data + page - 1) / page * page;
  const uintptr_t end = (data + tensor.numel() * tensor.element_size()) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace iou_d2
