"""Trains and evaluates sets of methods over seeds, sharing every training that it can."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from omegaconf import DictConfig

from .. import method_table
from ..config import load_config
from ..config.loading import as_saved
from ..config.nodes import differences
from ..engine.run_folder import RunFolder
from ..engine.runs import pin_paths, run_evaluation, run_training
from ..errors import UserError, listing
from ..files import read_json, write_json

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
        typed = method_table.parse("" if methods == BASELINE else methods)
        names = method_table.expand(
            typed, two_stage="roi_heads" in cfg.model, frozen="freeze" in typed
        )
        return cls(tuple(f"{x}:{typed[x]}" if typed.get(x) else x for x in names), tuple(overrides))

    @property
    def name(self) -> str:
        """Safe as a file name."""
        return quote("+".join([*(self.methods or [BASELINE]), *self.overrides]), safe="+=")

    def training(self) -> "Recipe":
        """Without what only changes inference."""
        test_only = {name for name, method in method_table.METHODS.items() if method.test_only}
        return replace(self, methods=tuple(x for x in self.methods if x not in test_only))

    def detector(self) -> "Recipe | None":
        """What to train first and freeze, if anything."""
        if "freeze" not in self.methods:
            return None
        return Recipe(tuple(x for x in self.training().methods if x not in method_table.ATTACHED))


@dataclass
class Comparison:
    """Each training is a run in `output`/runs, and each result a file in `output`/results."""

    config_file: str
    overrides: Sequence[str]
    output: Path

    def recipes(self, texts: Sequence[str]) -> dict[str, Recipe]:
        """Checks every set before any trains, and that `output` holds no other comparison."""
        base = load_config(self.config_file, "", self.overrides)
        recipes = {text: Recipe.parse(text, base) for text in texts}
        for recipe in recipes.values():
            self.config(recipe, 0)
        if not (base.data.val_json or base.dataloader.test.dataset.names):
            raise UserError("a comparison needs data.val_json")
        pin_paths(base)
        base.train.output_dir = ""
        record = self.output / "settings.json"
        if record.exists() and (changes := differences(read_json(record), as_saved(base))):
            raise UserError(
                f"{self.output} holds a comparison with other settings. Choose another --output:"
                f"{listing(changes)}"
            )
        write_json(record, as_saved(base))
        return recipes

    def folder(self, recipe: Recipe, seed: int) -> RunFolder:
        return RunFolder(self.output / "runs" / recipe.training().name / f"seed{seed}")

    def config(self, recipe: Recipe, seed: int, trained: bool = False) -> DictConfig:
        folder, detector = self.folder(recipe, seed), recipe.detector()
        overrides = [
            *self.overrides,
            *recipe.overrides,
            f"train.seed={seed}",
            f"train.output_dir={folder.path}",
        ]
        if trained:
            overrides.append(f"train.init_checkpoint={folder.final}")
        elif detector:
            overrides.append(f"train.init_checkpoint={self.folder(detector, seed).final}")
        return load_config(self.config_file, recipe.methods, overrides)

    def result(self, recipe: Recipe, seed: int) -> dict[str, float]:
        """The metrics, from an earlier call if there was one."""
        path = self.output / "results" / f"{recipe.name}.seed{seed}.json"
        if path.exists():
            return read_json(path)
        if detector := recipe.detector():
            self.result(detector, seed)
        logger.info(f"\n{', '.join(recipe.methods) or BASELINE}, seed {seed}")
        if self.folder(recipe, seed).final.exists():
            metrics = run_evaluation(self.config(recipe, seed, trained=True))
        else:
            started = self.folder(recipe, seed).has_weights()
            metrics = run_training(self.config(recipe, seed), resume=started)
        write_json(path, metrics)
        return metrics
