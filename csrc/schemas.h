// Operator schemas. Shape and autograd rules are in iou_d2/ops, as the stable ABI has neither.
#pragma once

#define POOLING_ARGUMENTS                                                                  \
  "Tensor[] features, Tensor rois, Tensor levels, float[] scales, int height, int width, " \
  "int sampling_ratio, bool aligned"

namespace iou_d2 {

template <class Library>
void define_operators(Library& m) {
  m.def("pool(" POOLING_ARGUMENTS ") -> Tensor");
  m.def("_pool_feature_grad(Tensor grad, " POOLING_ARGUMENTS ") -> Tensor[]");
  m.def("_pool_box_grad(Tensor grad, " POOLING_ARGUMENTS ") -> Tensor");
  m.def(
      "pool_bytes(Tensor image, Tensor rois, float scale, int height, int width, bool aligned) "
      "-> Tensor");
  m.def("winograd_conv(Tensor input, Tensor weights, Tensor bias, bool relu) -> Tensor");
  m.def("depthwise_weight_grad(Tensor grad, Tensor input, int size) -> Tensor");
  m.def(
      "convnext_mlp(Tensor input, Tensor residual, Tensor norm_weight, Tensor norm_bias, "
      "Tensor first, Tensor first_bias, Tensor second, Tensor second_bias, Tensor scale, "
      "float eps) -> Tensor");
  m.def("nms_leaders(Tensor boxes, Tensor keys, Tensor groups, float threshold) -> Tensor");
  m.def(
      "soft_nms(Tensor boxes, Tensor scores, Tensor? guide, Tensor groups, float threshold, "
      "bool gaussian, float sigma, float min_score) -> Tensor");
}

}  // namespace iou_d2
