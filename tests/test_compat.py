"""Users' own Detectron2 scripts, with `import iou_d2` at the top and no compiled module."""

import textwrap

from tests.support import runs

TOP = """
import sys
sys.modules["detectron2._C"] = None  # so that it cannot be imported, even where it was built
import iou_d2
"""


def run_script(script, *arguments):
    process = runs.start("-c", TOP + textwrap.dedent(script), *arguments)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def test_the_tutorial_runs_with_workers_and_without_a_main_file(shapes, tmp_path):
    script = """
        import cv2, torch
        from detectron2 import model_zoo
        from detectron2.config import get_cfg
        from detectron2.data import DatasetCatalog
        from detectron2.data.datasets import register_coco_instances
        from detectron2.engine import DefaultPredictor, DefaultTrainer, default_setup
        from detectron2.evaluation import COCOEvaluator
        from detectron2.structures import Boxes, BoxMode, Instances
        from detectron2.utils.visualizer import Visualizer

        shapes, output = sys.argv[1:]
        register_coco_instances("shapes", {}, f"{shapes}/val.json", shapes)
        cfg = get_cfg()
        cfg.merge_from_file(model_zoo.get_config_file("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"))
        cfg.merge_from_list('''
            DATASETS.TRAIN ("shapes",) DATASETS.TEST () DATALOADER.NUM_WORKERS 1
            INPUT.MIN_SIZE_TRAIN (64,) INPUT.MIN_SIZE_TEST 64 SOLVER.IMS_PER_BATCH 2
            SOLVER.MAX_ITER 2 SOLVER.STEPS () MODEL.DEVICE cpu MODEL.RESNETS.DEPTH 18
            MODEL.RESNETS.RES2_OUT_CHANNELS 64 MODEL.RESNETS.NORM GN MODEL.FPN.OUT_CHANNELS 8
            MODEL.ROI_BOX_HEAD.FC_DIM 8 MODEL.ROI_HEADS.NUM_CLASSES 3 SEED 0
        '''.split() + ["MODEL.WEIGHTS", "", "OUTPUT_DIR", output])
        default_setup(cfg, None)
        DefaultTrainer(cfg).train()

        cfg.MODEL.WEIGHTS = f"{output}/model_final.pth"
        image = cv2.imread(f"{shapes}/val_0001.png")
        found = DefaultPredictor(cfg)(image)["instances"]
        assert (Visualizer(image).draw_instance_predictions(found).get_image() != image).any()

        evaluator = COCOEvaluator("shapes", output_dir=output)
        evaluator.reset()
        for record in DatasetCatalog.get("shapes"):
            objects = record["annotations"]
            boxes = torch.tensor([item["bbox"] for item in objects]).float()
            perfect = Instances(
                (64, 64),
                pred_boxes=Boxes(BoxMode.convert(boxes, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
                pred_classes=torch.tensor([item["category_id"] for item in objects]),
                scores=torch.ones(len(objects)),
            )
            evaluator.process([record], [{"instances": perfect}])
        print("AP is", round(evaluator.evaluate()["bbox"]["AP"], 6))
    """
    assert "AP is 100.0" in run_script(script, shapes, tmp_path)


def test_pytorch_stays_as_it_was_and_a_missing_operator_is_named():
    script = """
        assert "torch" not in sys.modules
        import pytest, torch
        before = set(vars(torch.jit))
        from detectron2 import layers, model_zoo, modeling, structures
        assert set(vars(torch.jit)) == before and "pkg_resources" not in sys.modules

        boxes, image = torch.ones(2, 5), torch.ones(1, 1, 4, 4)
        for call in (
            lambda: structures.pairwise_iou_rotated(*[structures.RotatedBoxes(boxes)] * 2),
            lambda: layers.nms_rotated(boxes, boxes[:, 0], 0.5),
            lambda: layers.ROIAlignRotated((2, 2), 1.0, 0)(image, torch.zeros(1, 6)),
        ):
            with pytest.raises(ValueError, match="rotated boxes need Detectron2's compiled"):
                call()
        with pytest.raises(ValueError, match="deformable convolutions need"):
            sys.modules["detectron2._C"].modulated_deform_conv_forward()  # as a GPU does
    """
    run_script(script)


def test_a_script_hears_no_notice_that_is_meant_for_detectron2():
    script = """
        import torch
        from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
        anchors = DefaultAnchorGenerator(sizes=[8], aspect_ratios=[1], strides=[4])
        print(len(anchors([torch.zeros(1, 1, 2, 3)])[0]))
    """
    assert run_script(script) == "6\n"
