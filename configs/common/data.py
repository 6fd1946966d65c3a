import detectron2.data.transforms as T
from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

from iou_d2.data import ImageMapper

# COCO files, and the folder that their file names start from. A file that is given here takes the
# place of the registered data set named below.
data = {
    "train_json": "",
    "val_json": "",
    "image_root": "",
    "train_image_root": "",
    "val_image_root": "",
}

dataloader = OmegaConf.create(flags={"allow_objects": True})

dataloader.train = {
    "dataset": {"names": "coco_2017_train", "filter_empty": True, "min_keypoints": 0},
    "mapper": L(ImageMapper)(
        is_train=True,
        augmentations=[
            L(T.ResizeShortestEdge)(
                short_edge_length=[640, 672, 704, 736, 768, 800],
                sample_style="choice",
                max_size=1333,
            ),
            L(T.RandomFlip)(horizontal=True),
        ],
        image_format="${model.input_format}",
        use_instance_mask=False,
        use_keypoint=False,
    ),
    "sampler": None,
    "total_batch_size": 16,
    "aspect_ratio_grouping": True,
    "num_workers": 4,
}

dataloader.test = {
    "dataset": {"names": "coco_2017_val"},
    "mapper": L(ImageMapper)(
        is_train=False,
        augmentations=[L(T.ResizeShortestEdge)(short_edge_length=800, max_size=1333)],
        image_format="${model.input_format}",
    ),
}

dataloader.evaluator = {"kpt_oks_sigmas": None}
