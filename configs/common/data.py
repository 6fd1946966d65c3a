import detectron2.data.transforms as T
from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

from iou_d2.data import ImageMapper, TestLoader, TrainLoader, load_dataset
from iou_d2.evaluation import CocoScorer

# Files that are given here take the place of the registered data sets named below.
data = {
    "path": "",  # what a labelling tool exported: a folder, a COCO file or a data.yaml
    "format": "",  # coco, yolo, voc or labelme, for a folder that holds several
    "exclude": None,  # files and folders in the export to leave out
    "min_score": None,  # from which a box that has a score, as predictions do, is a label
    "split_seed": 0,  # draws the validation images, if the export has none
    # Or COCO files, and the folder that their file names start from.
    "train_json": "",
    "val_json": "",
    "image_root": "",  # also for an export whose images are elsewhere
    "train_image_root": "",
    "val_image_root": "",
    # Training takes these from the data unless they are given, and saves them with the run.
    "classes": None,  # names, in the model's order
    "white_levels": None,  # by dtype, the value of white in images of more than 8 bits
    "val_images": None,  # the images held out of data that has no validation split
}

dataloader = OmegaConf.create(flags={"allow_objects": True})

dataloader.train = L(TrainLoader)(
    dataset=L(load_dataset)(
        data="${data}",
        split="train",
        names="coco_2017_train",
        filter_empty=True,
        min_keypoints=0,
    ),
    mapper=L(ImageMapper)(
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
    sampler=None,
    total_batch_size=16,
    aspect_ratio_grouping=True,
    num_workers=4,
    seed="${train.seed}",
)

dataloader.test = L(TestLoader)(
    dataset=L(load_dataset)(data="${data}", split="val", names="coco_2017_val"),
    mapper=L(ImageMapper)(
        is_train=False,
        augmentations=[L(T.ResizeShortestEdge)(short_edge_length=800, max_size=1333)],
        image_format="${model.input_format}",
    ),
)

dataloader.evaluator = L(CocoScorer)(
    dataset="${..test.dataset}", kpt_oks_sigmas=None, max_dets_per_image=None
)
