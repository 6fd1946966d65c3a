"""A checkpoint in the layout that version 1 saved, filled with seeded numbers."""

import json

import numpy as np
import torch


def write_checkpoint(run):
    """From the run's checkpoint_layout.json, which has shapes where the tensors belong."""
    content, rng = (
        json.loads((run / "checkpoint_layout.json").read_text()),
        np.random.RandomState(0),
    )

    def weight(name, shape):
        if name.endswith("num_batches_tracked"):
            return torch.tensor(40)
        noise = torch.tensor(rng.standard_normal(shape), dtype=torch.float32)
        if len(shape) > 1:
            return noise / noise[0].numel() ** 0.5 / (10 if "_deltas" in name else 1)
        return noise / 10 + name.endswith(("weight", "running_var"))

    content["model"] = {name: weight(name, shape) for name, shape in content["model"].items()}
    content["training"]["optimizer"] = {
        k: {"step": torch.tensor(40.0), "exp_avg": torch.zeros(x), "exp_avg_sq": torch.ones(x)}
        for k, x in enumerate(content["training"]["optimizer"])
    }
    torch.save(content, run / "model_final.pth")
