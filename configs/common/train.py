train = {
    "output_dir": "output/run",
    # A checkpoint, or ImageNet weights: a path, detectron2://..., or hf://owner/name.
    "init_checkpoint": "detectron2://ImageNetPretrained/MSRA/R-50.pkl",
    "max_iter": 90000,
    "epochs": None,  # in place of max_iter
    "image_size": None,  # the shorter side at test; the sizes in training scale with it
    "scales": None,  # a call of iou_d2.data.Scales: the levels and tiles of an image at test
    # What `RandomSymmetry` and zoom may do: "auto" measures it, or else a list of "mirror",
    # "upside_down" and "quarter_turn".
    "symmetries": "auto",
    "masks": "auto",  # whether zoom has masks: "auto" learns them if the labels have any
    "max_detections": None,  # raises the model's limits to allow so many in an image
    "backbone": None,  # a timm model in place of the config's own, such as convnext_atto.d2_in1k
    "ema": False,  # True or a decay: tests and saves a moving average of the weights
    "patience": None,  # stops after this many evaluations without a gain
    "seed": 0,  # a negative seed is replaced by a random one
    "device": "auto",
    # `enabled` is for training and `inference` for testing: True, False, or "auto" (or None) for
    # where the hardware has it. `dtype` is "bfloat16", "float16" or "auto".
    "amp": {"enabled": False, "inference": False, "dtype": "auto"},
    "compile": False,  # torch.compile for the backbone
    "clip_grad_norm": None,
    "ddp": {"broadcast_buffers": False, "find_unused_parameters": False, "fp16_compression": False},
    "checkpointer": {"period": 5000, "max_to_keep": 3},
    "eval_period": 5000,
    "log_period": 20,
    "hooks": [],  # further hooks and event writers
    "report": False,  # ends by writing report.html
    "cudnn_benchmark": False,
}
