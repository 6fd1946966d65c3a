"""The models that `audit` and `tighten` train for themselves."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config import load_config
from ..config.saving import config_text
from ..data.dataset import Dataset
from ..data.formats.labels import Labels
from ..data.images import WhiteLevels
from ..data.sources import labelled, merged
from ..engine.training import train_once
from ..errors import UserError
from ..inference.predictor import Predictor
from ..inference.refiner import ArrayInterface, Refiner
from ..outputs import Outputs

_OUR_CONFIGS = ("audit.py", "box_refiner.py")
_KEPT_FIELDS = ("bbox", "category_id", "iscrowd", "segmentation")


@dataclass
class OwnModels:
    """A model is named after its data and settings, so a repeated command finds or resumes it."""

    config: str
    overrides: Sequence[str]
    outputs: Outputs
    levels: WhiteLevels

    def trained_on(
        self, dataset: Dataset, *settings: str, start: ArrayInterface | None = None
    ) -> ArrayInterface:
        """`settings` are the command's own, which the user's overrides replace."""
        chosen = [*settings, *self.overrides]
        if start:
            chosen.append(f"train.init_checkpoint={start.trained.run.weights_file}")
        cfg, labels = load_config(self.config, "", chosen), _as_coco(dataset)
        if not cfg.model.get("zoom"):
            raise UserError(f"{self.config} has no zoom, which is what judges the boxes")
        identity = dataset.fingerprint(with_pixels=True), config_text(cfg)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        folder = self.outputs.folder / "models" / key[:12]
        self.outputs.write_json(file := folder.with_suffix(".json"), labels)
        chosen = ["train.log_period=200", f"data.white_levels={dict(self.levels) or None}", *chosen]
        chosen += [f"data.train_json={file}", "data.val_json=", f"train.output_dir={folder}"]
        train_once(load_config(self.config, "", chosen))
        device = [setting for setting in chosen if setting.startswith("train.device")]
        interface = Predictor if "backbone" in cfg.model else Refiner
        # The folder may have been there before, so only a config of the user's own earns trust.
        return interface(folder, overrides=device, trust=self.config not in _OUR_CONFIGS)


def as_one_set(parts: Sequence[Labels]) -> Dataset:
    """The labelled images. One that is in several splits has the labels with the most objects."""
    dataset, by_file = labelled(merged([part.checked() for part in parts])), defaultdict(list)
    for record in dataset.records:
        by_file[record["file_name"]].append(record)
    return dataset.with_records(
        [max(own, key=lambda record: len(record["annotations"])) for own in by_file.values()]
    )


def _as_coco(dataset: Dataset) -> dict:
    images, annotations = [], []
    for number, record in enumerate(dataset.records):
        images.append({"id": number, "file_name": str(Path(record["file_name"]).absolute())})
        for annotation in record["annotations"]:
            fields = {name: annotation[name] for name in _KEPT_FIELDS if name in annotation}
            annotations.append({"image_id": number} | fields)
    categories = [category | {"id": number} for number, category in enumerate(dataset.categories)]
    return {"images": images, "annotations": annotations, "categories": categories}
