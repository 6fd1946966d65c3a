data: {classes: null, exclude: null, format: '', image_root: '', min_score: null, path: '', split_seed: 0,
  train_image_root: '', train_json: '', val_image_root: '', val_images: null, val_json: '', white_levels: null}
dataloader:
  evaluator: {_target_: iou_d2.evaluation.CocoScorer, dataset: '${..test.dataset}', kpt_oks_sigmas: null,
    max_dets_per_image: null}
  test:
    _target_: iou_d2.data.TestLoader
    dataset: {_target_: iou_d2.data.load_dataset, data: '${data}', names: '', split: val}
    mapper:
      _target_: iou_d2.data.ImageMapper
      augmentations:
      - {_target_: detectron2.data.transforms.ResizeShortestEdge, max_size: 896, short_edge_length: 448}
      image_format: ${model.input_format}
      is_train: false
      keep_original: true
  train:
    _target_: iou_d2.data.TrainLoader
    aspect_ratio_grouping: false
    dataset: {_target_: iou_d2.data.load_dataset, data: '${data}', filter_empty: false, filter_unlabelled: true,
      min_keypoints: 0, names: '', split: train}
    mapper:
      _target_: iou_d2.data.ImageMapper
      augmentations:
      - _target_: detectron2.data.transforms.ResizeShortestEdge
        max_size: 1120
        sample_style: range
        short_edge_length: [314, 560]
      - _target_: iou_d2.data.RandomSymmetry
        symmetries: {_target_: iou_d2.data.Symmetries}
      image_format: ${model.input_format}
      is_train: true
      keep_original: true
      mosaic: {_target_: iou_d2.data.Mosaic, scales: '${train.scales}', size: 352}
      use_instance_mask: false
      use_keypoint: false
    num_workers: 0
    sampler: null
    seed: ${train.seed}
    total_batch_size: 4
format_version: 4
lr_multiplier:
  _target_: iou_d2.solver.Warmup
  max_iter: ${..train.max_iter}
  scheduler:
    _target_: fvcore.common.param_scheduler.CompositeParamScheduler
    interval_scaling: [rescaled, rescaled]
    lengths: [0.3, 0.7]
    schedulers:
    - {_target_: fvcore.common.param_scheduler.ConstantParamScheduler, value: 1.0}
    - {_target_: fvcore.common.param_scheduler.LinearParamScheduler, end_value: 0.0, start_value: 1.0}
  warmup_factor: 0.01
  warmup_iters: 50
model:
  _target_: iou_d2.modeling.IoURCNN
  backbone:
    _target_: detectron2.modeling.FPN
    bottom_up:
      _target_: iou_d2.modeling.TimmBackbone
      freeze_at: 2
      name: convnext_atto.d2_in1k
      out_features: [res3, res4, res5]
      pretrained: true
    in_features: ${.bottom_up.out_features}
    out_channels: 64
    top_block: {_target_: detectron2.modeling.backbone.fpn.LastLevelMaxPool}
  input_format: RGB
  pixel_mean: [123.675, 116.28, 103.53]
  pixel_std: [58.395, 57.12, 57.375]
  proposal_generator:
    _target_: iou_d2.modeling.SparseRPN
    anchor_generator:
      _target_: detectron2.modeling.anchor_generator.DefaultAnchorGenerator
      aspect_ratios: [0.5, 1.0, 2.0]
      offset: 0.0
      sizes:
      - [16, 28]
      - [45, 72]
      - [115, 160]
      - [230, 320]
      strides: [8, 16, 32, 64]
    anchor_matcher:
      _target_: detectron2.modeling.matcher.Matcher
      allow_low_quality_matches: true
      labels: [0, -1, 1]
      thresholds: [0.3, 0.7]
    batch_size_per_image: 128
    box2box_transform:
      _target_: detectron2.modeling.box_regression.Box2BoxTransform
      weights: [1.0, 1.0, 1.0, 1.0]
    head: {_target_: detectron2.modeling.proposal_generator.StandardRPNHead, in_channels: '${...backbone.out_channels}',
      num_anchors: 6}
    in_features: [p3, p4, p5, p6]
    nms_thresh: 0.7
    positive_fraction: 0.5
    post_nms_topk: [300, 300]
    pre_nms_topk: [600, 500]
  roi_heads:
    _target_: iou_d2.modeling.StagedROIHeads
    batch_size_per_image: 96
    box_heads:
    - _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: []
      fc_dims: [256, 256]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${.....backbone.out_channels}',
        height: 5, width: 5}
    - _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: []
      fc_dims: [256, 256]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${.....backbone.out_channels}',
        height: 5, width: 5}
    - _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: []
      fc_dims: [256, 256]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${.....backbone.out_channels}',
        height: 5, width: 5}
    box_in_features: [p3, p4, p5]
    box_pooler:
      _target_: iou_d2.modeling.PyramidPooler
      canonical_box_size: 160
      output_size: 5
      pooler_type: ROIAlignV2
      sampling_ratio: 0
      scales: [0.125, 0.0625, 0.03125]
    box_predictors:
    - _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [10.0, 10.0, 5.0, 5.0]
      cls_agnostic_bbox_reg: true
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 256}
      num_classes: ${...num_classes}
      test_nms_thresh: 0.5
      test_score_thresh: 0.02
      test_topk_per_image: 100
    - _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [20.0, 20.0, 10.0, 10.0]
      cls_agnostic_bbox_reg: true
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 256}
      num_classes: ${...num_classes}
      test_nms_thresh: ${..0.test_nms_thresh}
      test_score_thresh: ${..0.test_score_thresh}
      test_topk_per_image: ${..0.test_topk_per_image}
    - _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [30.0, 30.0, 15.0, 15.0]
      cls_agnostic_bbox_reg: true
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 256}
      num_classes: ${...num_classes}
      test_nms_thresh: ${..0.test_nms_thresh}
      test_score_thresh: ${..0.test_score_thresh}
      test_topk_per_image: ${..0.test_topk_per_image}
    num_classes: 3
    positive_fraction: 0.33
    proposal_matchers:
    - _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.5]
    - _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.6]
    - _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.7]
    suppression: {_target_: iou_d2.modeling.Suppression, decay: hard, guided: false, sigma: 0.5}
    test_stage: null
  zoom:
    _target_: iou_d2.modeling.Zoom
    lessons:
      _target_: iou_d2.modeling.ZoomJitter
      boxes_per_image: 6
      negative_fraction: 0.2
      noise: [0.02, 0.19]
    min_score: 0.12
    network:
      _target_: iou_d2.modeling.ZoomNetwork
      backbone:
        _target_: iou_d2.modeling.TimmBackbone
        freeze_at: 2
        input_format: ${....input_format}
        name: convnext_atto.d2_in1k
        out_features: [res2, res3, res4]
        pixel_mean: [0.0, 0.0, 0.0]
        pixel_std: [1.0, 1.0, 1.0]
        pretrained: true
      context: 0.3
      crop_size: 96
      num_classes: ${...roi_heads.num_classes}
      width: 48
    rescoring: {_target_: iou_d2.modeling.Rescoring, class_power: 1.0, duplicate_iou: 0.8, neighbour_iou: 0.5,
      neighbour_weight: 0.3, odds_power: 4.0, score_power: 0.1}
optimizer:
  _target_: iou_d2.solver.Muon
  fused: true
  lr: 0.0007
  params: {_target_: iou_d2.solver.parameter_groups, backbone_lr_factor: 0.2, lr: '${..lr}', matrix_lr_factor: 2.0,
    weight_decay_norm: 0.0, zoom_lr: 0.001}
  weight_decay: 0.05
overridden: [model.roi_heads.num_classes, optimizer.lr]
pretrained_weights:
- {licence: apache-2.0, name: convnext_atto.d2_in1k}
train:
  amp: {dtype: auto, enabled: null, inference: false}
  backbone: null
  checkpointer: {max_to_keep: 1, period: 500}
  clip_grad_norm: 5.0
  compile: false
  cudnn_benchmark: false
  ddp: {broadcast_buffers: false, find_unused_parameters: false, fp16_compression: false}
  device: auto
  ema: false
  epochs: auto
  eval_period: 0
  hooks: []
  image_size: auto
  init_checkpoint: ''
  log_period: 20
  max_detections: null
  max_iter: 1500
  output_dir: output/run
  patience: null
  report: true
  scales: {_target_: iou_d2.data.Scales, size: '${dataloader.test.mapper.augmentations.0.short_edge_length}'}
  seed: 0
  symmetries: auto
