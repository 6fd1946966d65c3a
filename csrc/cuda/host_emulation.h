// Runs the CUDA kernels on CPU tensors, as the operators of `iou_d2_emulated`, for the tests.
// Blocks run in turn. Each thread is a coroutine that runs until its next barrier, so a missing
// barrier usually shows as a wrong result. This checks logic; it says nothing of a GPU's speed.
#pragma once

#include <ucontext.h>

#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define REGISTER_CUDA_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(iou_d2_emulated, CPU, library)

namespace iou_d2 {

struct Position {
  unsigned x;
};
inline Position blockIdx, threadIdx;

namespace emulation {
struct Thread {
  ucontext_t context;
  bool finished;
  char stack[1 << 15];
};
inline std::vector<Thread> threads(kThreads);
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void run_thread() {
  body();
  threads[threadIdx.x].finished = true;
}

inline void run_block() {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    thread.finished = false;
    makecontext(&thread.context, run_thread, 0);
  }
  for (int finished = 0, round = 0; finished == 0; ++round) {
    for (unsigned turn = 0; turn < kThreads; ++turn) {
      // Both orders occur, so that results cannot rely on either.
      threadIdx.x = (blockIdx.x + round) % 2 ? kThreads - 1 - turn : turn;
      swapcontext(&scheduler, &threads[threadIdx.x].context);
      finished += threads[threadIdx.x].finished;
    }
    STD_TORCH_CHECK(finished % kThreads == 0, "only some threads of a block reached a barrier");
  }
}
}  // namespace emulation

inline void __syncthreads() {
  swapcontext(&emulation::threads[threadIdx.x].context, &emulation::scheduler);
}
inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor&, int64_t blocks, Arguments... arguments) {
  emulation::body = [&] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) emulation::run_block();
}

}  // namespace iou_d2
