import numpy as np
import pycocotools.mask as rle
import pytest
import torch
from detectron2.structures import Instances

from iou_d2.masks import CroppedMasks, Patch


def pasted(patch, size):
    return CroppedMasks([patch], size)[0].numpy()


def random_masks(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        mask = np.zeros(rng.integers(1, 60, 2), bool)
        y, x = (slice(*np.sort(rng.integers(-9, side + 9, 2).clip(0))) for side in mask.shape)
        mask[y, x] = rng.random(mask[y, x].shape) < rng.choice([0.1, 0.9, 1])
        yield mask


def test_run_lengths_are_those_of_pycocotools_both_ways():
    for mask in random_masks(300):
        theirs = rle.encode(np.asfortranarray(mask, np.uint8))
        patch = Patch.of(theirs, mask.shape)
        assert np.array_equal(pasted(patch, mask.shape), mask)
        assert patch.to_rle(mask.shape)["counts"] == theirs["counts"].decode()
        assert [patch.x, patch.y, *patch.pixels.shape[::-1]] == rle.toBbox(theirs).tolist()


def test_the_iou_is_that_of_pycocotools():
    shapes = np.random.default_rng(0).uniform(0, 50, (20, 1, 6)).tolist()
    theirs = [rle.merge(rle.frPyObjects(shape, 40, 50)) for shape in shapes]
    patches = [Patch.of(shape, (40, 50)) for shape in shapes]
    ours = [[a.iou(b) for b in patches] for a in patches]
    assert np.array(ours) == pytest.approx(rle.iou(theirs, theirs, [0] * 20))


@pytest.mark.parametrize("rows", [slice(1, 3), [2, 0], torch.tensor([True, False, True]), 1])
def test_cropped_masks_read_like_a_tensor(rows):
    wanted = torch.rand(3, 9, 7) < 0.5
    wanted[:, :2] = wanted[:, :, :1] = False
    masks = CroppedMasks([Patch(1, 2, mask[2:, 1:].numpy()) for mask in wanted], (9, 7))
    assert np.array_equal(masks[rows], wanted[rows])
    assert torch.equal(masks.sum((1, 2)), wanted.sum((1, 2)))
    found = Instances((9, 7), pred_masks=masks).to("cpu")
    assert np.array_equal(Instances.cat([found[1:], found[:1]]).pred_masks, wanted[[1, 2, 0]])
