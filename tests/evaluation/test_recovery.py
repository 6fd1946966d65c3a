from tests.support import runs


def test_training_reports_the_recovery_of_loosened_boxes(refiner_run):
    last = runs.history(refiner_run)[-1]
    assert 0.68 < last["recovery/IoU_loosened"] < 0.8
    assert last["recovery/IoU_refined"] > last["recovery/IoU_loosened"] + 0.04
