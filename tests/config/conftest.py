import pytest
from detectron2.data.datasets import register_coco_instances


@pytest.fixture(scope="session")
def yacs_options(shapes):
    for split in ("train", "val"):
        register_coco_instances(f"tutorial_{split}", {}, str(shapes / f"{split}.json"), str(shapes))
    levels = ["rung0", "rung1", "rung2"]
    return {
        "DATASETS.TRAIN": ("tutorial_train",),
        "DATASETS.TEST": ("tutorial_val",),
        "DATALOADER.NUM_WORKERS": 0,
        "INPUT.MIN_SIZE_TRAIN": (64,),
        "INPUT.MIN_SIZE_TEST": 64,
        "MODEL.DEVICE": "cpu",
        "MODEL.WEIGHTS": "",
        "MODEL.BACKBONE.NAME": "Ladder",
        "MODEL.RPN.IN_FEATURES": levels,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[12], [24], [48]],
        "MODEL.ROI_HEADS.IN_FEATURES": levels,
        "MODEL.ROI_HEADS.NUM_CLASSES": 3,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
        "MODEL.ROI_BOX_HEAD.NAME": "MeanHead",
        "SOLVER.IMS_PER_BATCH": 2,
        "SOLVER.MAX_ITER": 3,
        "SOLVER.STEPS": (),
    }
