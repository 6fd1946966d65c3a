data: {image_root: '', train_image_root: '', train_json: '', val_image_root: '', val_json: ''}
dataloader:
  evaluator: {kpt_oks_sigmas: null}
  test:
    dataset: {names: ''}
    mapper:
      _target_: iou_d2.data.ImageMapper
      augmentations:
      - {_target_: detectron2.data.transforms.ResizeShortestEdge, max_size: 448, short_edge_length: 320}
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
        short_edge_length: [320]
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
  warmup_iters: 50
model:
  _target_: iou_d2.modeling.IoURetinaNet
  anchor_generator:
    _target_: detectron2.modeling.anchor_generator.DefaultAnchorGenerator
    aspect_ratios: [0.5, 1.0, 2.0]
    offset: 0.0
    sizes:
    - [16.0, 20.15873679831797, 25.39841683149119]
    - [32.0, 40.31747359663594, 50.79683366298238]
    - [64.0, 80.63494719327188, 101.59366732596476]
    - [128.0, 161.26989438654377, 203.18733465192952]
    - [256.0, 322.53978877308754, 406.37466930385904]
    strides: [8, 16, 32, 64, 128]
  anchor_matcher:
    _target_: detectron2.modeling.matcher.Matcher
    allow_low_quality_matches: true
    labels: [0, -1, 1]
    thresholds: [0.4, 0.5]
  backbone:
    _target_: iou_d2.modeling.BalancedFPN
    balance: {_target_: iou_d2.modeling.BalancePyramid, channels: '${..out_channels}', level: 1, refine: non_local}
    bottom_up:
      _target_: detectron2.modeling.ResNet
      freeze_at: 2
      out_features: [res3, res4, res5]
      stages: {_target_: detectron2.modeling.ResNet.make_default_stages, depth: 18, norm: FrozenBN}
      stem: {_target_: detectron2.modeling.backbone.BasicStem, in_channels: 3, norm: '${..stages.norm}',
        out_channels: 64}
    in_features: ${.bottom_up.out_features}
    out_channels: 64
    top_block: {_target_: detectron2.modeling.backbone.fpn.LastLevelP6P7, in_channels: 512, out_channels: '${..out_channels}'}
  box2box_transform:
    _target_: detectron2.modeling.box_regression.Box2BoxTransform
    weights: [1.0, 1.0, 1.0, 1.0]
  box_loss:
    _target_: iou_d2.modeling.BoxLoss
    box_reg: {_target_: iou_d2.modeling.BalancedL1, alpha: 0.5, beta: 0.11, gamma: 1.5}
    carl: {_target_: iou_d2.modeling.ScoreWeightedRegression, bias: 0.2, power: 1.0}
    pos_weights: {_target_: iou_d2.modeling.IoURankWeights, bias: 0.0, power: 2.0}
  focal_loss_alpha: 0.25
  focal_loss_gamma: 2.0
  freeze_detector: true
  head:
    _target_: iou_d2.modeling.NormedRetinaNetHead
    conv_dims: [64, 64, 64]
    input_shape:
    - {_target_: detectron2.layers.ShapeSpec, channels: '${....backbone.out_channels}'}
    - {_target_: detectron2.layers.ShapeSpec, channels: '${....backbone.out_channels}'}
    - {_target_: detectron2.layers.ShapeSpec, channels: '${....backbone.out_channels}'}
    - {_target_: detectron2.layers.ShapeSpec, channels: '${....backbone.out_channels}'}
    - {_target_: detectron2.layers.ShapeSpec, channels: '${....backbone.out_channels}'}
    norm: ''
    num_anchors: 9
    num_classes: ${..num_classes}
    prior_prob: 0.01
  head_in_features: [p3, p4, p5, p6, p7]
  input_format: RGB
  iou_branch:
    _target_: iou_d2.modeling.IoUBranch
    context: 0.15
    head:
      _target_: iou_d2.modeling.IoUHead
      conv_dims: [64, 32]
      fc_dims: [512]
      input_shape: {_target_: detectron2.layers.ShapeSpec, channels: 64, height: '${...pooler.output_size}',
        width: '${.height}'}
      num_classes: ${...num_classes}
      offsets: true
    in_features: [p3, p4, p5]
    jitter: {_target_: iou_d2.modeling.BoxJitter, boxes_per_image: 96, min_iou: 0.5}
    loss_weight: 1.0
    pooler:
      _target_: iou_d2.modeling.PyramidPooler
      output_size: 7
      pooler_type: PrRoIPool
      scales: [0.125, 0.0625, 0.03125]
  max_detections_per_image: 100
  num_classes: 80
  pixel_mean: [123.675, 116.28, 103.53]
  pixel_std: [58.395, 57.12, 57.375]
  refiner: {_target_: iou_d2.modeling.GradientAscent, max_drop: 0.01, min_gain: 0.001, step_size: 0.5,
    steps: 5}
  suppression: {_target_: iou_d2.modeling.Suppression, decay: linear, guided: true, sigma: 0.5}
  test_nms_thresh: 0.5
  test_score_thresh: 0.05
  voting: {_target_: iou_d2.modeling.BoxVoting, duplicate_iou: 0.7, iou_power: 0.5, sharpness: 8.0}
optimizer:
  _target_: iou_d2.solver.AdamW
  fused: true
  lr: 0.0007
  params: {_target_: iou_d2.solver.parameter_groups, backbone_lr_factor: 0.2, lr: '${..lr}', weight_decay_norm: 0.0}
  weight_decay: 0.05
train:
  amp: {dtype: auto, enabled: auto, inference: false}
  checkpointer: {max_to_keep: 1, period: 500}
  clip_grad_norm: null
  compile: false
  ddp: {broadcast_buffers: false, find_unused_parameters: false, fp16_compression: false}
  device: auto
  eval_period: 0
  init_checkpoint: hf://timm/resnet18.tv_in1k
  log_period: 20
  max_iter: 1500
  output_dir: output/run
  seed: 0
