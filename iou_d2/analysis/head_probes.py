"""What goes on inside an R-CNN's box head: the figures of the Cascade, Libra and PISA papers."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from ..modeling import IoUBins, Sampler, StagedROIHeads
from ..modeling.boxes import iou
from ..modeling.sampling.matches import Matches, Samples, match
from ..modeling.sampling.ranking import positive_ranks

_BINS = 20
_RANKS = 10


def _centres(high: float, bins: int) -> Tensor:
    return (torch.arange(bins, dtype=torch.float64) + 0.5) * high / bins


class HeadProbes:
    """Adds up histograms over images, on the test-time proposals."""

    def __init__(self, heads: StagedROIHeads) -> None:
        self.heads = heads
        # figure -> series -> [2, bins]: how many boxes, and the sum of a value over them
        self.sums: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def _add(
        self, figure: str, series: str, bins: Tensor, count: int, values: Tensor | None = None
    ) -> None:
        bins = bins.long().clamp(0, count - 1).cpu()
        weights = None if values is None else values.double().cpu()
        sums = torch.stack(
            [bins.bincount(minlength=count).double(), bins.bincount(weights, count).double()]
        )
        self.sums[figure][series] = self.sums[figure].get(series, 0) + sums

    def look_at(self, features: dict[str, Tensor], proposals: Instances, target: Instances) -> None:
        heads = self.heads
        for k, stage in enumerate(heads.stages):
            (matches,) = match(
                [proposals.proposal_boxes.tensor], [target], stage.matcher, heads.num_classes
            )
            predictions = stage(heads.pool(features, [proposals]))
            if k == 0:
                self._sample_negatives(matches, stage.positive_iou)
                self._rank_positives(
                    stage.samples(matches, predictions.logits[0], predictions.deltas)
                )
            if not heads.is_cascade:
                return
            (proposals,) = stage.next_proposals(predictions, [proposals])
            near, after = (
                matches.gt_ious >= 0.5,
                iou(proposals.proposal_boxes.tensor, matches.gt_boxes),
            )
            bins = matches.gt_ious[near] * _BINS - _BINS / 2
            self._add("stages", f"stage {k + 1}", bins, _BINS // 2, after[near])

    def _sample_negatives(self, matches: Matches, positive_iou: float) -> None:
        for name, sampler in {
            "random": Sampler(),
            "IoU-balanced": Sampler(neg_strata=IoUBins()),
        }.items():
            # Test-time proposals are fewer than in training, so take few, to leave a choice.
            count = min(self.heads.batch_size_per_image, len(matches) // 4)
            rows, _ = sampler(
                matches,
                None,
                num_classes=self.heads.num_classes,
                count=count,
                positive_fraction=0,
                positive_iou=positive_iou,
            )
            self._add("negatives", name, matches.gt_ious[rows] / positive_iou * 10, 10)

    def _rank_positives(self, samples: Samples) -> None:
        rows, ranks = positive_ranks(samples)
        classes = samples.matches.gt_classes[rows]
        # As a share of the class's positives, or only common classes would reach the later ranks.
        shares = ranks / (classes[:, None] == classes).sum(1)
        self._add(
            "ranks", "positives", shares * _RANKS, _RANKS, samples.log_probs[rows, classes].exp()
        )

    def summary(self) -> dict[str, Any]:
        def curves(figure: str, x: Tensor, value: Any) -> dict[str, Any]:
            series = {name: value(*sums).tolist() for name, sums in self.sums[figure].items()}
            # JSON has no NaN for the bins that stayed empty.
            return {
                "x": x.tolist(),
                "series": {k: [y if y == y else None for y in v] for k, v in series.items()},
            }

        negative_ious = _centres(self.heads.stages[0].positive_iou, 10)
        summary = {
            "sampled_negatives": curves(
                "negatives", negative_ious, lambda count, _: 100 * count / count.sum()
            ),
            "score_by_rank": curves(
                "ranks", _centres(100, _RANKS), lambda count, total: total / count
            ),
        }
        if self.heads.is_cascade:
            ious = 0.5 + _centres(0.5, _BINS // 2)
            summary["stage_histograms"] = curves("stages", ious, lambda count, _: count)
            summary["stage_regression"] = curves("stages", ious, lambda count, total: total / count)
        return summary
