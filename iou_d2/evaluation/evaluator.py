"""COCO's metrics as a Detectron2 evaluator."""

import logging
from collections.abc import Sequence
from itertools import chain

from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from detectron2.utils import comm

from ..data.dataset import Category, Dataset, class_names
from ..errors import UserError
from ..masks import CroppedMasks
from .scoring import score

logger = logging.getLogger(__name__)

HEADLINE = ("AP", "AP50", "AP75", "AP90")


def to_results(instances: Instances) -> list[dict]:
    """COCO results without an image, whose `category_id` is still the model's class number."""
    instances = instances.to("cpu")
    masks = instances.get_fields().get("pred_masks")
    if isinstance(masks, CroppedMasks):  # Detectron2 would make each as large as the image
        instances.remove("pred_masks")
    results = instances_to_coco_json(instances, None)
    if isinstance(masks, CroppedMasks):
        for result, patch in zip(results, masks.patches, strict=True):
            result["segmentation"] = patch.to_rle(masks.image_size)
    if instances.has("pred_ious"):
        for result, value in zip(results, instances.pred_ious.tolist(), strict=True):
            result["pred_iou"] = value
    return results


def identified(result: dict, image_id: object, name: str, classes: Sequence[Category]) -> dict:
    """With ids, and with the names that leave no doubt about what those mean."""
    category = classes[result["category_id"]]
    ids = {"image_id": image_id, "category_id": category["id"]}
    return result | ids | {"file_name": name, "category_name": category["name"]}


class CocoScorer(DatasetEvaluator):
    """Gives `COCOEvaluator`'s numbers and AP90, for a data set from `load_dataset`.

    Args:
        tasks: of "bbox", "segm" and "keypoints". The default is all that both sides have.
        max_dets_per_image: the default is COCO's, unless the data is too dense for that.

    Attributes:
        results: after `evaluate`, the COCO results, in the main process.
        by_record: the same for each record, with positions among the categories for ids.
    """

    def __init__(
        self,
        *,
        dataset: Dataset,
        tasks: Sequence[str] | None = None,
        max_dets_per_image: int | None = None,
        kpt_oks_sigmas: Sequence[float] | None = None,
    ) -> None:
        if not dataset.objects():
            raise UserError(f"{dataset.source} has no objects to evaluate on")
        self.dataset, self.tasks, self.max_dets_per_image = dataset, tasks, max_dets_per_image
        self.sigmas = list(kpt_oks_sigmas) if kpt_oks_sigmas else None
        self.reset()

    def reset(self) -> None:
        self.found: dict[tuple, list[dict]] = {}
        self.by_record: list[list[dict]] = []
        self.results: list[dict] = []

    def process(self, inputs: list[dict], outputs: list[dict]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            self.found[image["file_name"], image["image_id"]] = to_results(output["instances"])

    def scorable(self, masks: bool, keypoints: bool) -> list[str]:
        """The tasks for a model with these outputs. Raises if the data does not allow one."""
        objects, tasks = self.dataset.objects(), ["bbox"]
        if masks and any("segmentation" in item for item in objects):
            tasks.append("segm")
        everything = [item for record in self.dataset.records for item in record["annotations"]]
        if keypoints and all("keypoints" in item for item in everything):
            if (count := len(objects[0]["keypoints"]) // 3) != len(self.sigmas or range(17)):
                raise UserError(
                    f"dataloader.evaluator.kpt_oks_sigmas needs {count} values, one a keypoint"
                )
            tasks.append("keypoints")
        return [task for task in tasks if task in (self.tasks or tasks)]

    def evaluate(self) -> dict[str, dict[str, float]]:
        """An image that was never processed counts as one without detections."""
        found = dict(chain.from_iterable(share.items() for share in comm.gather(self.found)))
        if not comm.is_main_process():
            return {}
        dataset = self.dataset
        self.by_record = by_record = [
            found.pop((record["file_name"], record["image_id"]), []) for record in dataset.records
        ]
        if found:
            raise UserError(f"{next(iter(found))[0]} was run, but is not in {dataset.source}")
        results = [
            identified(result, record["image_id"], str(record["name"]), dataset.categories)
            for record, rows in zip(dataset.records, by_record, strict=True)
            for result in rows
        ]
        self.results = [result for result in results if result["category_id"] is not None]
        first, objects = results[0] if results else {}, dataset.objects()
        tasks = self.scorable("segmentation" in first, "keypoints" in first)
        if "segm" in tasks and (lacking := sum("segmentation" not in item for item in objects)):
            logger.warning(f"segm/AP leaves out {lacking} of {len(objects)} objects without a mask")
        return {
            task: score(dataset, by_record, task, self.sigmas, self.max_dets_per_image).summary(
                class_names(dataset.categories)
            )
            for task in tasks
        }
