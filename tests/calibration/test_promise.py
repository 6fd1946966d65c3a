import numpy as np
import pytest

from iou_d2.calibration import Promise, choose_rule
from iou_d2.errors import UserError
from tests.support.held_out import as_detections, simulated

PROMISE = Promise(precision=0.9, iou=0.8, confidence=0.9)
UNSEEN = simulated(4000, seed=1000)


def outcomes(rule):
    return UNSEEN.are_right(PROMISE.iou)[rule.accepts_in(UNSEEN.boxes)]


def without_pred_ious(held_out):
    boxes = held_out.boxes.copy()
    boxes["pred_iou"] = 0
    return held_out._replace(boxes=boxes)


def test_the_promise_is_kept_over_repeated_splits_and_a_best_guess_is_not():
    splits = [simulated(120, seed) for seed in range(40)]
    tested = [outcomes(choose_rule(split, PROMISE)) for split in splits]
    assert sum(len(right) and right.mean() < 0.9 for right in tested) <= 4
    assert np.mean(list(map(len, tested))) > 0.3 * UNSEEN.objects
    guessed = [outcomes(choose_rule(split, Promise(0.9, 0.8, 0))) for split in splits]
    assert sum(right.mean() < 0.9 for right in guessed) > 10


def test_errors_in_rare_crowded_images_cannot_break_it():
    """One image in 60 has 200 confident boxes that are all wrong. Many splits have none."""

    def spoilt(held_out, seed):
        boxes, rng = held_out.boxes, np.random.default_rng(seed)
        crowded = np.flatnonzero(rng.random(held_out.images) < 1 / 60)
        wrong = np.array([(image, 0.99, 0.99, 0, False) for image in crowded], boxes.dtype)
        return held_out._replace(boxes=np.concatenate([boxes, wrong.repeat(200)]))

    unseen, broken = spoilt(UNSEEN, 1000), 0
    for seed in range(30):
        rule = choose_rule(spoilt(simulated(80, seed), seed), PROMISE)
        right = unseen.are_right(0.8)[rule.accepts_in(unseen.boxes)]
        broken += len(right) and right.mean() < 0.9
    assert broken <= 3


def test_it_accepts_more_than_the_class_score_can():
    ours = theirs = 0
    for split in (simulated(300, seed) for seed in range(4)):
        ours += len(outcomes(choose_rule(split, PROMISE)))
        by_score = choose_rule(without_pred_ious(split), PROMISE)
        theirs += by_score.accepts_in(without_pred_ious(UNSEEN).boxes).sum()
    assert ours > 1.3 * theirs


def test_an_images_detections_are_judged_as_the_held_out_ones_were():
    rule = choose_rule(simulated(200, 0), PROMISE)
    for image in range(30):
        boxes = UNSEEN.boxes[UNSEEN.boxes["image"] == image]
        assert rule.accepts(as_detections(boxes)).tolist() == rule.accepts_in(boxes).tolist()


def test_too_little_data_promises_nothing_even_if_all_of_it_is_right():
    for images, accepts in [(PROMISE.least_images - 2, False), (2 * PROMISE.least_images, True)]:
        held_out = simulated(images, 0, boxes_per_image=1)
        held_out.boxes[["score", "iou", "is_first"]] = 0.99, 1, True
        rule = choose_rule(held_out, PROMISE)
        assert rule.accepts_in(held_out.boxes).any() == accepts
        assert ("too few" in rule.summary) != accepts


@pytest.mark.parametrize("values", [(1, 0.8, 0.9), (0.9, 0.3, 0.9), (0.9, 0.8, 1), (95, 0.8, 0.9)])
def test_what_cannot_be_promised_is_refused(values):
    with pytest.raises(UserError, match="below 1"):
        Promise(*values)
