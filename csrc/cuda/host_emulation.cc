// The library that the tests build from the CUDA sources. It is no part of the extension.
#include "../schemas.h"
#include "pooling.cu"

STABLE_TORCH_LIBRARY(iou_d2_emulated, m) { iou_d2::define_operators(m); }
