"""Trains and evaluates sets of methods over seeds, sharing every training that it can."""

import hashlib
import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from omegaconf import DictConfig

from ..config import load_config
from ..config.saving import as_saved
from ..engine.builders import read_data
from ..engine.run_folder import RunFolder
from ..engine.setup import absolute_paths, check_numbers
from ..engine.training import train_once
from ..engine.validation import run_evaluation
from ..errors import UserError, listing
from ..files import read_json
from ..lazy import differences
from ..methods import METHODS, registry
from ..outputs import Outputs, digest
from ..planning import Choice, apply_plan

logger = logging.getLogger(__name__)

BASELINE = "baseline"


@dataclass(frozen=True)
class Recipe:
    """Methods in table order, and overrides of its own."""

    methods: tuple[str, ...]
    overrides: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str, cfg: DictConfig) -> "Recipe":
        """From "baseline", "cascade,libra" or "cascade train.max_iter=2000"."""
        methods, *overrides = shlex.split(text) or [BASELINE]
        typed = registry.parse("" if methods == BASELINE else methods)
        names = registry.expand(typed, two_stage="roi_heads" in cfg.model, frozen="freeze" in typed)
        return cls(
            tuple(f"{name}:{typed[name]}" if typed.get(name) else name for name in names),
            tuple(overrides),
        )

    @property
    def name(self) -> str:
        """Safe as a file name."""
        return quote("+".join([*(self.methods or [BASELINE]), *self.overrides]), safe="+=")

    def training(self) -> "Recipe":
        """Without what only changes inference."""
        test_only = {name for name, method in METHODS.items() if method.test_only}
        return replace(self, methods=tuple(word for word in self.methods if word not in test_only))

    def detector(self) -> "Recipe | None":
        """What to train first and freeze, if anything."""
        if "freeze" not in self.methods:
            return None
        return Recipe(tuple(word for word in self.training().methods if not _is_attached(word)))


def _is_attached(word: str) -> bool:
    method = METHODS[word.partition(":")[0]]
    return word == "freeze" or bool(method.part) or any(map(_is_attached, method.needs))


@dataclass
class Comparison:
    """Each training is a run in `output`/runs, and each result a file in `output`/results.

    Both are filed under a digest of what they were made from, so edited inputs never meet old rows.
    """

    config_file: str
    overrides: Sequence[str]
    output: Path
    trust: bool = False

    def __post_init__(self) -> None:
        self.outputs = Outputs(self.output, "compare")
        self.outputs.claim(
            *(self.output / f"comparison.{suffix}" for suffix in ("md", "json", "png"))
        )
        self._digests: dict[str, str] = {}

    def recipes(self, texts: Sequence[str]) -> dict[str, Recipe]:
        """Checks every set before any trains, and that `output` holds no other comparison."""
        base = load_config(self.config_file, "", self.overrides, self.trust)
        recipes = {text: Recipe.parse(text, base) for text in texts}
        for recipe in recipes.values():
            self.config(recipe, 0)
        check_numbers(base)
        apply_plan(base, [absolute_paths(base), Choice({"train.output_dir": "", "overridden": []})])
        record = self.output / "settings.json"
        self.outputs.claim(record)
        if record.exists() and (changes := differences(read_json(record), as_saved(base))):
            raise UserError(
                f"{self.output} holds a comparison with other settings. Choose another --output:"
                f"{listing(changes)}"
            )
        self.outputs.write_json(record, as_saved(base))
        return recipes

    def _digest(self, recipe: Recipe, part: str) -> str:
        """Of the training data and first weights, or of the validation data, by their content."""
        key = shlex.join(
            word for word in recipe.overrides if word.startswith(("data", "train.init"))
        )
        if key + part not in self._digests:
            cfg = load_config(
                self.config_file, "", [*self.overrides, *shlex.split(key)], self.trust
            )
            splits, start = read_data(cfg, "train", "val"), Path(cfg.train.init_checkpoint)
            if splits.train is None or splits.val is None:
                raise UserError(
                    "a comparison needs data.path, or data.train_json and data.val_json"
                )
            trained_on = splits.train.fingerprint(True) + (digest(start) if start.is_file() else "")
            self._digests[key + "train"] = hashlib.sha256(trained_on.encode()).hexdigest()[:8]
            self._digests[key + "val"] = splits.val.fingerprint(with_pixels=True)[:8]
        return self._digests[key + part]

    def folder(self, recipe: Recipe, seed: int) -> RunFolder:
        name = f"seed{seed}.{self._digest(recipe, 'train')}"
        return RunFolder(self.output / "runs" / recipe.training().name / name)

    def config(self, recipe: Recipe, seed: int, trained: bool = False) -> DictConfig:
        folder, detector = self.folder(recipe, seed), recipe.detector()
        own = [f"train.seed={seed}", f"train.output_dir={folder.path}"]
        if detector:
            own.append(f"train.init_checkpoint={self.folder(detector, seed).final}")
        overrides = [*self.overrides, *recipe.overrides, *own]
        cfg = load_config(self.config_file, recipe.methods, overrides, self.trust)
        if trained:  # as the run was planned, but with this row's methods for the test
            weights = f"train.init_checkpoint={folder.final}"
            run = load_config(folder.config, "", [weights], trust=True)
            planned = {key: run[key] for key in ("dataloader", "train")}
            apply_plan(cfg, [Choice(planned | {"data.val_images": run.data.val_images})])
        return cfg

    def result(self, recipe: Recipe, seed: int) -> dict[str, float]:
        """The metrics, from an earlier call if there was one."""
        made_from = ".".join(self._digest(recipe, split) for split in ("train", "val"))
        path = self.output / "results" / f"{recipe.name}.seed{seed}.{made_from}.json"
        if path.exists():
            return read_json(path)
        if detector := recipe.detector():
            self.result(detector, seed)
        logger.info(f"\n{', '.join(recipe.methods) or BASELINE}, seed {seed}")
        metrics = train_once(self.config(recipe, seed))
        metrics = metrics or run_evaluation(self.config(recipe, seed, trained=True))
        self.outputs.write_json(path, metrics)
        return metrics
