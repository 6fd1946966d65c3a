// PyTorch's stable ABI, as the kernels of every device use it.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>

namespace iou_d2 {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// The type of sums and coordinates for features of type T.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

inline void check_same_device(const Tensor& a, const Tensor& b) {
  STD_TORCH_CHECK(a.device() == b.device(), "all tensors must be on the same device");
}

}  // namespace iou_d2
