import pytest

from iou_d2.analysis.diagnosis import Diagnosis
from tests.support.annotations import dataset_of

TRUTH = [(0, 0, 0, 100, 100), (1, 200, 200, 100, 100)]


@pytest.mark.parametrize(
    ("cause", "detections", "lost"),
    [
        ("loose boxes", [TRUTH[0], (1, 200, 200, 100, 72)], 25),
        ("loose boxes", [TRUTH[0], (1, 200, 200, 100, 30)], 50),
        ("wrong classes", [TRUTH[0], (0, 200, 200, 100, 100)], 50),
        ("false alarms", [(0, 600, 600, 50, 50), *TRUTH], 25),
        ("misses", [TRUTH[0]], 50),
    ],
)
def test_the_lost_ap_goes_to_its_cause(cause, detections, lost):
    results = [
        {"category_id": x[0], "bbox": list(x[1:]), "score": 0.9 - k / 10}
        for k, x in enumerate(detections)
    ]
    got = Diagnosis(dataset_of(TRUTH), [results]).ap_lost()
    assert got == pytest.approx(dict.fromkeys(got, 0) | {cause: lost}, abs=1e-6)


def test_the_intervals_are_those_of_a_binomial_share():
    """Each image has one object, which is either found exactly or missed."""
    hit = [{"category_id": 0, "bbox": list(TRUTH[0][1:]), "score": 0.9}]
    for count in (40, 400):
        results = [hit if k % 2 else [] for k in range(count)]
        intervals = Diagnosis(dataset_of(TRUTH[:1], count), results).intervals()
        spread = 1.645 * 50 / count**0.5
        for name in ("AP", "recall"):
            assert intervals[name] == pytest.approx([50 - spread, 50 + spread], abs=spread / 3)
        assert intervals["precision"] == [100, 100]


def test_the_threshold_and_the_confusion_matrix():
    found = [(TRUTH[0], 0.9), ((0, *TRUTH[1][1:]), 0.95), ((1, 600, 600, 9, 9), 0.2)]
    results = [{"category_id": x[0], "bbox": list(x[1:]), "score": score} for x, score in found]
    summary = Diagnosis(dataset_of(TRUTH), [results]).summary()
    assert summary["suggested"] == {"threshold": 0.9, "precision": 50, "recall": 50}
    assert summary["confusion"]["counts"] == [[1, 0, 0], [1, 0, 0], [0, 0, 0]]
