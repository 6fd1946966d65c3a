train = {
    "output_dir": "output/run",
    # A checkpoint, or ImageNet weights: a path, detectron2://..., or hf://owner/name.
    "init_checkpoint": "detectron2://ImageNetPretrained/MSRA/R-50.pkl",
    "max_iter": 90000,
    "seed": 0,  # a negative seed is replaced by a random one
    "device": "auto",
    # `enabled` is for training and `inference` for testing: True, False, or "auto" for where the
    # hardware has it. `dtype` is "bfloat16", "float16" or "auto".
    "amp": {"enabled": False, "inference": False, "dtype": "auto"},
    "compile": False,  # torch.compile for the backbone
    "clip_grad_norm": None,
    "ddp": {"broadcast_buffers": False, "find_unused_parameters": False, "fp16_compression": False},
    "checkpointer": {"period": 5000, "max_to_keep": 3},
    "eval_period": 5000,
    "log_period": 20,
}
