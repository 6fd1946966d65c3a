"""How an IoU head trains on a frozen detector."""

from .optim import AdamW as optimizer
from .optim import cosine as lr_multiplier

optimizer.lr = 7e-4
train = {"max_iter": 1500, "clip_grad_norm": None}
dataloader = {"train": {"total_batch_size": 4}}
