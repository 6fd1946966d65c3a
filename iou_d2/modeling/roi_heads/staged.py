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

from ..boxes import clip, is_finite, is_valid, rows_where, split_like
from ..iou.ascent import GradientAscent
from ..iou.branch import IoUBranch
from ..iou.selection import Selection
from ..iou.suppression import Suppression
from ..iou.voting import BoxVoting
from ..sampling.losses import BoxLoss, require_smooth_l1
from ..sampling.matches import Matches, match
from ..sampling.samplers import Sampler
from .box_stage import BoxStage, IntegralOutputLayers, Predictions

TEST_SETTINGS = ("test_score_thresh", "test_nms_thresh", "test_topk_per_image")


class StagedROIHeads(StandardROIHeads):
    """Takes the arguments of `StandardROIHeads` or, in the plural, those of `CascadeROIHeads`.

    With no slot filled it has that class's parameter names, losses and detections. Parts and
    slots are plain attributes, which may be replaced after construction.

    Args:
        sampler: chooses each stage's training boxes from all that the stage before it regressed.
            Without one, the first stage draws at random and later ones take all of that draw.
        scale_gradient: divides the gradient into the features by the number of stages, as
            Detectron2 does. The paper's authors weigh the stages' losses instead.
        test_stage: tests this stage alone, counted from 1. None averages all stages' scores.
        test_on_last_boxes: the paper's ensemble, in which every stage's classifier scores the
            last stage's input boxes. In Detectron2's, each scores its own.
        test_iterations: runs the last stage this many times at test, each on the boxes before.
    """

    # A subclass of the stock class that has its own of these would bypass the slots, or they it.
    BYPASSED = ("forward", "_forward_box", "label_and_sample_proposals", "_sample_proposals")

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
        scale_gradient: bool = True,
        test_stage: int | None = None,
        test_on_last_boxes: bool = False,
        test_iterations: int = 1,
        **stock: Any,
    ) -> None:
        if box_heads is not None:
            if not 0 < len(box_heads) == len(box_predictors) == len(proposal_matchers):
                raise ValueError(
                    "box_heads, box_predictors and proposal_matchers need equal lengths"
                )
            stock["box_head"] = nn.ModuleList(box_heads)
            stock["box_predictor"] = nn.ModuleList(box_predictors)
            stock["proposal_matcher"] = proposal_matchers[0]
        super().__init__(**stock)
        self.proposal_matchers = list(proposal_matchers)
        self.sampler = sampler
        self.box_loss = box_loss
        self.iou_branch = iou_branch
        self.suppression = suppression or Suppression()
        self.voting = voting
        self.refiner = refiner
        self.scale_gradient = scale_gradient
        self.test_stage = test_stage
        self.test_on_last_boxes = test_on_last_boxes
        self.test_iterations = test_iterations
        self._check_settings()

    @property
    def is_cascade(self) -> bool:
        return isinstance(self.box_head, nn.ModuleList)

    @property
    def stages(self) -> list[BoxStage]:
        if not self.is_cascade:
            return [BoxStage(self.box_head, self.box_predictor, self.proposal_matcher)]
        parts = zip(self.box_head, self.box_predictor, self.proposal_matchers, strict=True)
        return [BoxStage(*part) for part in parts]

    @property
    def selection(self) -> Selection:
        """A cascade has the test settings of its last stage, as in Detectron2."""
        predictor = self.stages[-1].predictor
        return Selection.of(self, *(getattr(predictor, name) for name in TEST_SETTINGS))

    def _our_loss(self, stage: BoxStage) -> BoxLoss | None:
        """None where the predictor's own losses serve."""
        weighs = self.sampler is not None and self.sampler.neg_weights is not None
        needed = weighs or isinstance(stage.predictor, IntegralOutputLayers)
        return self.box_loss or (BoxLoss() if needed else None)

    def _check_settings(self) -> None:
        stages = self.stages
        if self.test_stage not in (None, *range(1, len(stages) + 1)):
            raise ValueError(f"test_stage must be None or from 1 to {len(stages)}")
        if self.test_iterations < 1:
            raise ValueError(f"test_iterations must be at least 1, not {self.test_iterations}")
        if any(getattr(stage.predictor.bbox_pred, "out_features", 4) != 4 for stage in stages[:-1]):
            raise ValueError("a cascade's box_predictors need cls_agnostic_bbox_reg=True")
        if self.is_cascade and self.train_on_pred_boxes:
            raise ValueError("a cascade cannot have train_on_pred_boxes")
        for stage in stages:
            stage.check_shapes()
            if self._our_loss(stage):
                _check_replaceable_losses(stage)
        changes = self.suppression != Suppression() or self.voting or self.test_iterations > 1
        if stages[-1].own("inference") and (changes or self.is_cascade):
            raise ValueError(
                f"{type(stages[-1].predictor).__name__} has its own `inference`, which cascade, "
                "iterative, iou_nms, soft_nms and vote would bypass"
            )
        if not stages[-1].own("inference"):
            _ = self.selection  # checks that the slots fit together

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """In training, the first stage's positives and the losses. At test, the detections."""
        if not self.training:
            return self.forward_with_given_boxes(features, self.detect(features, proposals)), {}
        assert targets is not None
        self._check_settings()
        positives, losses = self._train_stages(features, proposals, targets)
        losses |= self._forward_mask(features, positives)
        losses |= self._forward_keypoint(features, positives)
        if self.iou_branch:
            losses |= self.iou_branch.losses(features, targets)
        return positives, losses

    def detect(self, features: dict[str, Tensor], proposals: list[Instances]) -> list[Instances]:
        """The detections, without masks or keypoints."""
        self._check_settings()
        stage = self.stages[-1]
        if not stage.own("inference"):
            return self.selection(features, self.candidates(features, proposals))
        outputs = stage(self.pool(features, proposals)).outputs
        found, _ = stage.predictor.inference(outputs, proposals)
        return self.selection.assess(features, found, self.refiner) if self.iou_branch else found

    def forward_with_given_boxes(
        self, features: dict[str, Tensor], instances: list[Instances]
    ) -> list[Instances]:
        instances = self._forward_mask(features, instances)
        if self.mask_on:
            for result in instances:
                result.pred_masks = result.pred_masks.float()
        if not self.keypoint_on:
            return instances
        # Keypoint coordinates take the heat maps' dtype.
        maps = {name: features[name].float() for name in self.keypoint_in_features}
        with torch.autocast(instances[0].pred_boxes.device.type, enabled=False):
            return self._forward_keypoint(maps, instances)

    def pool(self, features: dict[str, Tensor], proposals: list[Instances]) -> Tensor:
        maps = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(maps, [image.proposal_boxes for image in proposals])
        if pooled.requires_grad and self.is_cascade and self.scale_gradient:
            count = len(self.box_head)
            pooled.register_hook(lambda grad: grad / count)
        return pooled

    def candidates(
        self, features: dict[str, Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        """Each image's (box, class) pairs that pass the score threshold, before suppression."""
        *earlier, last = self.stages[: self.test_stage]
        voters = earlier if self.test_stage is None else []
        probs = []
        repeats = [last] * (self.test_iterations - 1)
        for k, stage in enumerate(earlier + repeats):
            predictions = stage(self.pool(features, proposals))
            if k < len(voters) and not self.test_on_last_boxes:
                probs.append(stage.probs(predictions, proposals))
            proposals = stage.next_proposals(predictions, proposals)
        pooled = self.pool(features, proposals)
        if self.test_on_last_boxes:
            probs = [stage.probs(stage(pooled), proposals) for stage in voters]
        predictions = last(pooled)
        scores = sum(probs, last.probs(predictions, proposals)) / (len(probs) + 1)
        # A stage whose boxes or scores are not finite gives no candidates.
        scores = scores[:, :-1].where(is_finite(predictions.deltas)[:, None], -1)

        results, start = [], 0
        boxes = [image.proposal_boxes.tensor for image in proposals]
        for image, score in zip(proposals, split_like(scores, boxes), strict=True):
            rows, classes = (score > last.predictor.test_score_thresh).nonzero().unbind(1)
            regressed = last.regress(predictions, proposals, rows + start, classes)
            result = Instances(image.image_size, scores=score[rows, classes], pred_classes=classes)
            result.pred_boxes = Boxes(clip(regressed, image.image_size))
            results.append(result)
            start = start + score.shape[0]
        return results

    def _train_stages(
        self, features: dict[str, Tensor], proposals: list[Instances], targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        boxes = [image.proposal_boxes.tensor for image in proposals]
        if self.proposal_append_gt:
            boxes = [
                torch.cat([own, target.gt_boxes.tensor])
                for own, target in zip(boxes, targets, strict=True)
            ]
        stages, storage = self.stages, get_event_storage()
        losses: dict[str, Tensor] = {}
        for k, stage in enumerate(stages):
            has_next = k + 1 < len(stages)
            matches = match(boxes, targets, stage.matcher, self.num_classes)
            everything, weights, of_all = _rows(matches, targets), None, None
            if self.sampler:
                if self.sampler.needs_predictions or has_next:
                    with torch.no_grad():
                        of_all = stage(self.pool(features, everything))
                    # Autocast would reuse those casts of the weights, which have no gradient.
                    torch.clear_autocast_cache()
                matches, weights = self.sample(stage, matches, of_all)
            elif k == 0:
                quotas = (self.batch_size_per_image, self.positive_fraction, self.num_classes)
                matches = [
                    image[torch.cat(subsample_labels(image.gt_classes, *quotas))]
                    for image in matches
                ]

            chosen = _rows(matches, targets, with_fields=bool(stage.own("losses")))
            predictions = stage(self.pool(features, chosen))
            with storage.name_scope(f"stage{k}" if self.is_cascade else "roi_head"):
                if box_loss := self._our_loss(stage):
                    terms = stage.losses(Matches.cat(matches), predictions, weights, box_loss)
                else:
                    terms = stage.predictor.losses(predictions.outputs, chosen)
            suffix = f"_stage{k}" if self.is_cascade else ""
            losses |= {name + suffix: value for name, value in terms.items()}
            if k == 0:
                positives = self._positives(stage, matches, predictions, targets)
            if has_next:
                outputs, given = (of_all, everything) if of_all else (predictions, chosen)
                moved = (
                    image.proposal_boxes.tensor for image in stage.next_proposals(outputs, given)
                )
                boxes = [image[is_valid(image)] for image in moved]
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
        rows = [rows_where(image.gt_classes < self.num_classes) for image in matches]
        positives = [image[chosen] for image, chosen in zip(matches, rows, strict=True)]
        results, start = _rows(positives, targets, with_fields=True), 0
        for result, image, chosen in zip(results, matches, rows, strict=True):
            if self.train_on_pred_boxes:
                given = _rows(matches, targets)
                moved = stage.regress(predictions, given, chosen + start, result.gt_classes)
                result.proposal_boxes = Boxes(moved)
            start += len(image)
        return results


def _rows(
    matches: list[Matches], targets: list[Instances], with_fields: bool = False
) -> list[Instances]:
    """Labelled proposals in Detectron2's form, `with_fields` of their objects such as masks."""
    results, objects_before = [], 0
    for image, target in zip(matches, targets, strict=True):
        has_fields = with_fields and (len(target) or not len(image))
        result = (
            target[image.gt_ids - objects_before] if has_fields else Instances(target.image_size)
        )
        result.proposal_boxes, result.gt_boxes = Boxes(image.boxes), Boxes(image.gt_boxes)
        result.gt_classes = image.gt_classes
        results.append(result)
        objects_before += len(target)
    return results


def _check_replaceable_losses(stage: BoxStage) -> None:
    users = "balanced_l1, isr_p, isr_n, carl and integral"
    if own := stage.own("losses", "box_reg_loss"):
        name = type(stage.predictor).__name__
        raise ValueError(f"{name} has its own `{own[0]}`, which {users} would bypass")
    require_smooth_l1(stage.predictor.box_reg_loss_type, f"each of {users}")
    if any(getattr(stage.predictor, name, False) for name in ("use_fed_loss", "use_sigmoid_ce")):
        raise ValueError(f"{users} need use_fed_loss and use_sigmoid_ce off")
