// Operator schemas. Shape and autograd rules are in iou_d2/ops, as the stable ABI has neither.
#include <Python.h>
#include <torch/csrc/stable/library.h>

// Importing this empty module loads the library, which runs the registrations.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr};
  return PyModule_Create(&module);
}

#define POOLING_ARGUMENTS                                                             \
  "Tensor[] features, Tensor rois, Tensor levels, float[] scales, int height, int width, " \
  "int sampling_ratio, bool aligned"

STABLE_TORCH_LIBRARY(iou_d2, m) {
  m.def("pool(" POOLING_ARGUMENTS ") -> Tensor");
  m.def("_pool_feature_grad(Tensor grad, " POOLING_ARGUMENTS ") -> Tensor[]");
  m.def("_pool_box_grad(Tensor grad, " POOLING_ARGUMENTS ") -> Tensor");
  m.def("nms_leaders(Tensor boxes, Tensor keys, Tensor groups, float threshold) -> Tensor");
  m.def(
      "soft_nms(Tensor boxes, Tensor scores, Tensor? guide, Tensor groups, float threshold, "
      "bool gaussian, float sigma, float min_score) -> Tensor");
}
