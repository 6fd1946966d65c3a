"""ROI heads with any number of box stages, and a slot for each method."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from .box_stage import BoxStage, IntegralOutputLayers, Predictions
from .boxes import clip, is_valid
from .inference import Selection, Suppression
from .iou_branch import IoUBranch
from .losses import BoxLoss, require_smooth_l1
from .refinement import GradientAscent
from .samples import Matches, match
from .sampling import Sampler
from .voting import BoxVoting

TEST_SETTINGS = ("test_score_thresh", "test_nms_thresh", "test_topk_per_image")


class StagedROIHeads(StandardROIHeads):
    """Takes the arguments of `StandardROIHeads` or, in the plural, those of `CascadeROIHeads`.

    With no slot filled it has that class's parameter names, losses and detections.

    Args:
        sampler: chooses each stage's training boxes from all that the stage before it regressed.
            Without one, the first stage draws at random and later ones take all of that draw.
        test_stage: tests this stage alone, counted from 1. None averages all stages' scores.
        test_iterations: runs the last stage this many times at test, each on the boxes before.
    """

    def __init__(
        self,
        *,
        box_heads: Sequence[nn.Module] | None = None,
        box_predictors: Sequence[FastRCNNOutputLayers] = (),
        proposal_matchers: Sequence[Matcher] = (),
        sampler: Sampler | None = None,
        box_loss: BoxLoss | None = None,
        iou_branch: IoUBranch | None = None,
        suppression: Suppression | None = None,
        voting: BoxVoting | None = None,
        refiner: GradientAscent | None = None,
        test_stage: int | None = None,
        test_iterations: int = 1,
        **stock: Any,
    ) -> None:
        if box_heads is None:
            parts = [(stock["box_head"], stock["box_predictor"], stock["proposal_matcher"])]
        elif 0 < len(box_heads) == len(box_predictors) == len(proposal_matchers):
            parts = list(zip(box_heads, box_predictors, proposal_matchers, strict=True))
            stock["box_head"] = nn.ModuleList(box_heads)
            stock["box_predictor"] = nn.ModuleList(box_predictors)
            stock["proposal_matcher"] = proposal_matchers[0]
        else:
            raise ValueError("box_heads, box_predictors and proposal_matchers need equal lengths")
        super().__init__(**stock)
        self.stages = [BoxStage(*part) for part in parts]
        self.is_cascade = box_heads is not None
        self.sampler = sampler
        self.test_stage = test_stage
        self.test_iterations = test_iterations
        self.iou_branch = iou_branch
        last = self.stages[-1].predictor
        # Detectron2's own loss knows nothing of weights or of further classifiers.
        integral = any(isinstance(x.predictor, IntegralOutputLayers) for x in self.stages)
        self.box_loss = box_loss or (BoxLoss() if sampler or integral else None)
        self.selection = Selection(
            iou_branch=iou_branch,
            suppression=suppression or Suppression(),
            voting=voting,
            refiner=refiner,
            nms_thresh=last.test_nms_thresh,
            topk=last.test_topk_per_image,
        )
        self._check_settings()

    def _check_settings(self) -> None:
        predictors = [stage.predictor for stage in self.stages]
        if self.test_stage not in (None, *range(1, len(predictors) + 1)):
            raise ValueError(f"test_stage must be None or from 1 to {len(predictors)}")
        if self.test_iterations < 1:
            raise ValueError(f"test_iterations must be at least 1, not {self.test_iterations}")
        if any(x.bbox_pred.out_features != 4 for x in predictors[:-1]):
            raise ValueError("a cascade's box_predictors need cls_agnostic_bbox_reg=True")
        if self.is_cascade and self.train_on_pred_boxes:
            raise ValueError("a cascade cannot have train_on_pred_boxes")
        for name in TEST_SETTINGS:
            if len({getattr(x, name) for x in predictors}) > 1:
                raise ValueError(f"the stages share one {name}: set box_predictors.0.{name}")
        for predictor in predictors if self.box_loss else []:
            require_smooth_l1(predictor.box_reg_loss_type, "a sampler, box_loss or integral loss")
            if any(getattr(predictor, name, False) for name in ("use_fed_loss", "use_sigmoid_ce")):
                raise ValueError("a sampler or box_loss needs use_fed_loss and use_sigmoid_ce off")

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """In training, the first stage's positives and the losses. At test, the detections."""
        if not self.training:
            detections = self.selection(features, self.candidates(features, proposals))
            return self.forward_with_given_boxes(features, detections), {}
        assert targets is not None
        positives, losses = self._train_stages(features, proposals, targets)
        losses |= self._forward_mask(features, positives)
        losses |= self._forward_keypoint(features, positives)
        if self.iou_branch:
            losses |= self.iou_branch.losses(features, targets)
        return positives, losses

    def forward_with_given_boxes(
        self, features: dict[str, Tensor], instances: list[Instances]
    ) -> list[Instances]:
        instances = self._forward_mask(features, instances)
        for result in instances if self.mask_on else []:
            result.pred_masks = result.pred_masks.float()
        if not self.keypoint_on:
            return instances
        # Keypoint coordinates take the heat maps' dtype.
        maps = {name: features[name].float() for name in self.keypoint_in_features}
        with torch.autocast(instances[0].pred_boxes.device.type, enabled=False):
            return self._forward_keypoint(maps, instances)

    def predict(
        self, stage: BoxStage, features: dict[str, Tensor], boxes: list[Tensor]
    ) -> Predictions:
        maps = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(maps, [Boxes(x) for x in boxes])
        if pooled.requires_grad and len(self.stages) > 1:
            # The stages together pull on the features as hard as one head would.
            pooled.register_hook(lambda grad: grad / len(self.stages))
        return stage(pooled)

    def candidates(
        self, features: dict[str, Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        """Each image's (box, class) pairs that pass the score threshold, before suppression."""
        boxes = [x.proposal_boxes.tensor for x in proposals]
        sizes = [x.image_size for x in proposals]
        *earlier, last = self.stages[: self.test_stage]
        probs = []
        for k, stage in enumerate([*earlier, *[last] * (self.test_iterations - 1)]):
            predictions = self.predict(stage, features, boxes)
            if k < len(earlier) and self.test_stage is None:
                probs.append(stage.probs(predictions))
            boxes = next_boxes(stage, boxes, predictions, sizes)
        predictions = self.predict(last, features, boxes)
        scores = sum(probs, last.probs(predictions)) / (len(probs) + 1)

        results, counts = [], [len(x) for x in boxes]
        per_image = zip(
            boxes, scores.split(counts), predictions.deltas.split(counts), sizes, strict=True
        )
        for inputs, score, deltas, size in per_image:
            rows, classes = (score[:, :-1] > last.predictor.test_score_thresh).nonzero().unbind(1)
            regressed = last.regress(inputs[rows], deltas[rows], classes)
            result = Instances(size, scores=score[rows, classes], pred_classes=classes)
            result.pred_boxes = Boxes(clip(regressed, size))
            results.append(result[regressed.isfinite().all(1)])
        return results

    def _train_stages(
        self, features: dict[str, Tensor], proposals: list[Instances], targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        boxes = [x.proposal_boxes.tensor for x in proposals]
        if self.proposal_append_gt:
            boxes = [torch.cat([x, y.gt_boxes.tensor]) for x, y in zip(boxes, targets, strict=True)]
        sizes, storage = [x.image_size for x in proposals], get_event_storage()
        losses: dict[str, Tensor] = {}
        for k, stage in enumerate(self.stages):
            has_next = k + 1 < len(self.stages)
            matches = match(boxes, targets, stage.matcher, self.num_classes)
            weights = of_all = None
            if self.sampler:
                if self.sampler.needs_predictions or has_next:
                    with torch.no_grad():
                        of_all = self.predict(stage, features, boxes)
                    # Autocast would reuse those casts of the weights, which have no gradient.
                    torch.clear_autocast_cache()
                matches, weights = self.sample(stage, matches, of_all)
            elif k == 0:
                quotas = (self.batch_size_per_image, self.positive_fraction, self.num_classes)
                matches = [x[torch.cat(subsample_labels(x.gt_classes, *quotas))] for x in matches]

            chosen = [x.boxes for x in matches]
            predictions = self.predict(stage, features, chosen)
            with storage.name_scope(f"stage{k}" if self.is_cascade else "roi_head"):
                stage_losses = stage.losses(
                    Matches.cat(matches), predictions, weights, self.box_loss
                )
            suffix = f"_stage{k}" if self.is_cascade else ""
            losses |= {name + suffix: value for name, value in stage_losses.items()}
            if k == 0:
                positives = self._positives(stage, matches, predictions, targets)
            if has_next:
                given, outputs = (boxes, of_all) if of_all else (chosen, predictions)
                boxes = [x[is_valid(x)] for x in next_boxes(stage, given, outputs, sizes)]
        return positives, losses

    def sample(
        self, stage: BoxStage, matches: list[Matches], predictions: Predictions | None
    ) -> tuple[list[Matches], Tensor]:
        """The sampler's choice for each image, and the classification weights of all of them."""
        assert self.sampler is not None
        chosen, weights, start = [], [], 0
        for image in matches:
            rows, samples = slice(start, start + len(image)), None
            if predictions:
                samples = stage.samples(
                    image, predictions.logits[0][rows], predictions.deltas[rows]
                )
            indices, image_weights = self.sampler(
                image,
                samples,
                num_classes=self.num_classes,
                count=self.batch_size_per_image,
                positive_fraction=self.positive_fraction,
                positive_iou=stage.positive_iou,
            )
            chosen.append(image[indices])
            weights.append(image_weights)
            start = rows.stop
        return chosen, torch.cat(weights)

    def _positives(
        self,
        stage: BoxStage,
        matches: list[Matches],
        predictions: Predictions,
        targets: list[Instances],
    ) -> list[Instances]:
        """What mask and keypoint heads train on: each positive with all its object's fields."""
        results, objects_before = [], 0
        all_deltas = predictions.deltas.split([len(x) for x in matches])
        for image, deltas, target in zip(matches, all_deltas, targets, strict=True):
            rows = (image.gt_classes < self.num_classes).nonzero()[:, 0]
            result, boxes = target[image.gt_ids[rows] - objects_before], image.boxes[rows]
            if self.train_on_pred_boxes:
                boxes = stage.regress(boxes, deltas[rows], result.gt_classes)
            result.proposal_boxes = Boxes(boxes)
            results.append(result)
            objects_before += len(target)
        return results


def next_boxes(
    stage: BoxStage, boxes: list[Tensor], predictions: Predictions, sizes: list[tuple[int, int]]
) -> list[Tensor]:
    """Each image's boxes after `stage`, clipped."""
    moved = stage.next_boxes(torch.cat(boxes), predictions).split([len(x) for x in boxes])
    return [clip(*pair) for pair in zip(moved, sizes, strict=True)]
