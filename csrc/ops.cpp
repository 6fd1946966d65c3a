#include <Python.h>

#include "schemas.h"
#include "tensors.h"

// Importing this empty module loads the library, which runs the registrations.
PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, nullptr};
  return PyModule_Create(&module);
}

STABLE_TORCH_LIBRARY(iou_d2, m) { iou_d2::define_operators(m); }
