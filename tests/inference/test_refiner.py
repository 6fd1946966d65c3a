from torch.testing import assert_close

from iou_d2 import Predictor, Refiner


def test_a_refiner_from_a_detectors_run_builds_no_detector(zoom_run, image):
    alone, whole = Refiner(zoom_run), Predictor(zoom_run)
    assert {name.partition(".")[0] for name in alone.model.state_dict()} == {"zoom"}
    assert_close(
        *(x.refine(image, [[5, 5, 30, 28]], [1]).pred_boxes.tensor for x in (alone, whole))
    )
