data: {image_root: '', train_image_root: '', train_json: shapes/train.json, val_image_root: '',
  val_json: shapes/val.json}
dataloader:
  evaluator: {kpt_oks_sigmas: null}
  test:
    dataset: {names: ''}
    mapper:
      _target_: iou_d2.data.ImageMapper
      augmentations:
      - _target_: detectron2.data.transforms.ResizeShortestEdge
        max_size: 448
        short_edge_length: [96, 96]
      image_format: ${model.input_format}
      is_train: false
  train:
    aspect_ratio_grouping: true
    dataset: {filter_empty: true, min_keypoints: 0, names: ''}
    mapper:
      _target_: iou_d2.data.ImageMapper
      augmentations:
      - _target_: detectron2.data.transforms.ResizeShortestEdge
        max_size: 448
        sample_style: choice
        short_edge_length: [96, 96]
      - {_target_: detectron2.data.transforms.RandomFlip, horizontal: true}
      image_format: ${model.input_format}
      is_train: true
      use_instance_mask: false
      use_keypoint: false
    num_workers: 0
    sampler: null
    total_batch_size: 4
format_version: 1
lr_multiplier:
  _target_: iou_d2.solver.Warmup
  max_iter: ${..train.max_iter}
  scheduler: {_target_: fvcore.common.param_scheduler.CosineParamScheduler, end_value: 0.0, start_value: 1.0}
  warmup_factor: 0.01
  warmup_iters: 10
model:
  _target_: iou_d2.modeling.IoURCNN
  backbone:
    _target_: iou_d2.modeling.BalancedFPN
    balance: {_target_: iou_d2.modeling.BalancePyramid, channels: '${..out_channels}', level: 2, refine: non_local}
    bottom_up:
      _target_: detectron2.modeling.ResNet
      freeze_at: 0
      out_features: [res2, res3, res4, res5]
      stages: {_target_: models.tiny_stages, norm: BN}
      stem: {_target_: detectron2.modeling.backbone.BasicStem, in_channels: 3, norm: '${..stages.norm}',
        out_channels: 8}
    in_features: ${.bottom_up.out_features}
    out_channels: 16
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
      - [16]
      - [32]
      - [64]
      - [128]
      - [256]
      strides: [4, 8, 16, 32, 64]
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
      num_anchors: 3}
    in_features: [p2, p3, p4, p5, p6]
    nms_thresh: 0.7
    positive_fraction: 0.5
    post_nms_topk: [60, 20]
    pre_nms_topk: [600, 500]
  roi_heads:
    _target_: iou_d2.modeling.StagedROIHeads
    batch_size_per_image: 24
    box_heads:
    - _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: []
      fc_dims: [8]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${.....backbone.out_channels}',
        height: 7, width: 7}
    - _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: []
      fc_dims: [8]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: '${.....backbone.out_channels}',
        height: 7, width: 7}
    box_in_features: [p2, p3, p4, p5]
    box_loss:
      _target_: iou_d2.modeling.BoxLoss
      box_reg: {_target_: iou_d2.modeling.BalancedL1, alpha: 0.5, beta: 1.0, gamma: 1.5}
      carl: {_target_: iou_d2.modeling.ScoreWeightedRegression, bias: 0.2, power: 1.0}
      pos_weights: {_target_: iou_d2.modeling.IoURankWeights, bias: 0.0, power: 2.0}
    box_pooler:
      _target_: iou_d2.modeling.PyramidPooler
      canonical_box_size: 128
      output_size: 7
      pooler_type: PrRoIPool
      sampling_ratio: 0
      scales: [0.25, 0.125, 0.0625, 0.03125]
    box_predictors:
    - _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [10.0, 10.0, 5.0, 5.0]
      cls_agnostic_bbox_reg: true
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 8}
      num_classes: ${...num_classes}
      test_nms_thresh: 0.5
      test_score_thresh: 0.05
      test_topk_per_image: 10
    - _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [20.0, 20.0, 10.0, 10.0]
      cls_agnostic_bbox_reg: true
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 8}
      num_classes: ${...num_classes}
      test_nms_thresh: ${..0.test_nms_thresh}
      test_score_thresh: ${..0.test_score_thresh}
      test_topk_per_image: ${..0.test_topk_per_image}
    iou_branch:
      _target_: iou_d2.modeling.IoUBranch
      head:
        _target_: iou_d2.modeling.IoUHead
        fc_dims: [8]
        input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 16, height: '${...pooler.output_size}',
          width: '${.height}'}
        num_classes: ${...num_classes}
      in_features: [p2, p3, p4, p5]
      jitter: {_target_: iou_d2.modeling.BoxJitter, boxes_per_image: 16, min_iou: 0.5}
      loss_weight: 1.0
      pooler:
        _target_: iou_d2.modeling.PyramidPooler
        output_size: 7
        pooler_type: PrRoIPool
        scales: [0.25, 0.125, 0.0625, 0.03125]
    num_classes: 3
    positive_fraction: 0.25
    proposal_matchers:
    - _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.5]
    - _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.6]
    refiner: {_target_: iou_d2.modeling.GradientAscent, max_drop: 0.01, min_gain: 0.001, step_size: 0.5,
      steps: 5}
    sampler:
      _target_: iou_d2.modeling.Sampler
      neg_strata: {_target_: iou_d2.modeling.IoUBins, num_bins: 3}
      neg_weights: {_target_: iou_d2.modeling.ScoreRankWeights, bias: 0.0, power: 0.5}
      pos_strata: {_target_: iou_d2.modeling.PerInstance}
    suppression: {_target_: iou_d2.modeling.Suppression, decay: hard, guided: true, sigma: 0.5}
    test_stage: null
optimizer:
  _target_: iou_d2.solver.AdamW
  fused: true
  lr: 0.004
  params: {_target_: iou_d2.solver.parameter_groups, backbone_lr_factor: 0.2, lr: '${..lr}', weight_decay_norm: 0.0}
  weight_decay: 0.05
train:
  amp: {dtype: auto, enabled: false, inference: false}
  checkpointer: {max_to_keep: 1, period: 38}
  clip_grad_norm: null
  compile: false
  ddp: {broadcast_buffers: false, find_unused_parameters: false, fp16_compression: false}
  device: cpu
  eval_period: 0
  init_checkpoint: ''
  log_period: 20
  max_iter: 40
  output_dir: run
  seed: 0
