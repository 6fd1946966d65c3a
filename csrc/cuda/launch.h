// How the CUDA kernels are started: on a GPU, or by host_emulation.h where there is none.
#pragma once

#include "../tensors.h"

namespace iou_d2 {
constexpr int kThreads = 256;
}

#ifdef __CUDACC__
#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/macros.h>

#define REGISTER_CUDA_KERNELS(library) STABLE_TORCH_LIBRARY_IMPL(iou_d2, CUDA, library)

namespace iou_d2 {

// Runs `blocks` blocks of kThreads on the device of `on`, in its current stream.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Tensor& on, int64_t blocks,
            Arguments... arguments) {
  if (blocks == 0) return;
  STD_TORCH_CHECK(blocks <= INT32_MAX, "the input is too large for one launch");
  const torch::stable::accelerator::DeviceGuard guard(on.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(on.get_device_index(), &stream));
  kernel<<<unsigned(blocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(arguments...);
  STD_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace iou_d2
#else
#include "host_emulation.h"
#endif
