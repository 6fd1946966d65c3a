"""Predicts a mask in a crop, as a function of the pixels of the full-size image.

A large object has far more pixels than its crop. So beside a logit for each place, the head gives
how a pixel's colour changes that logit, as a guided filter does (He, Sun and Tang 2010). An outline
then follows the edges, holes and thin parts that the crop only hinted at.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_HIDDEN = 32
# Colours enter as their distance from mid-grey, in these units.
_MID_GREY, _COLOUR_UNIT = 128, 32
# Outputs are multiplied by this, so that a short training reaches confident logits.
_GAIN = 4
# The guided filter's epsilon: colours that vary less than this about a place say little there.
_LEAST_VARIANCE = 0.05


class MaskMaps(NamedTuple):
    """Over R crops. A pixel's logit is `offsets` plus the product of `slopes` with its colour."""

    offsets: Tensor  # [R, 1, crop_size, crop_size]
    slopes: Tensor  # [R, 3, cells, cells]

    def rows(self, chosen: Tensor | slice) -> "MaskMaps":
        return MaskMaps(self.offsets[chosen], self.slopes[chosen])

    def logits(self, ys: Tensor, xs: Tensor, pixels: Tensor) -> Tensor:
        """[R, h, w] for [R, 3, h, w] pixels, at [R, h] and [R, w] fractions of the crop's sides."""
        with torch.autocast(pixels.device.type, enabled=False):
            offsets, slopes = (_sampled(maps, ys, xs) for maps in self)
            return offsets[:, 0] + (slopes * _colours(pixels)).sum(1)


class ZoomMaskHead(nn.Module):
    """On a map of `width` channels, which has a cell for each `stride` pixels of the crop."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.hidden = nn.Conv2d(width, _HIDDEN, 3, padding=1)
        # For each cell: a logit, the filter's weight, three slopes, and each pixel's correction.
        self.sizes = [1, 1, 3, stride**2]
        self.maps = nn.Conv2d(_HIDDEN, sum(self.sizes), 1)
        nn.init.zeros_(self.maps.weight[1:])
        nn.init.zeros_(self.maps.bias)  # type: ignore[arg-type]

    def forward(self, features: Tensor, crops: Tensor) -> MaskMaps:
        outputs = self.maps(self.hidden(features).relu()).float()
        with torch.autocast(crops.device.type, enabled=False):
            coarse, weight, slopes, fine = outputs.split(self.sizes, 1)
            logits = self._enlarged(_GAIN * coarse) + F.pixel_shuffle(fine, self.stride)
            colours = _colours(crops)
            cell_colours = F.avg_pool2d(colours, self.stride)
            fitted = self._fitted_slopes(logits.detach().sigmoid(), colours)
            slopes = _GAIN * (slopes + (1 + weight) * fitted)
            # Only what a pixel has beyond its cell's mean colour should count.
            expected = (self._enlarged(slopes) * self._enlarged(cell_colours)).sum(1, keepdim=True)
            return MaskMaps(logits - expected, slopes)

    def _enlarged(self, cells: Tensor) -> Tensor:
        return F.interpolate(cells, scale_factor=float(self.stride), mode="bilinear")

    def _fitted_slopes(self, probs: Tensor, colours: Tensor) -> Tensor:
        """How the mask varies with the colour, around each cell."""

        def local_mean(values: Tensor) -> Tensor:
            cells = F.avg_pool2d(values, self.stride)
            return F.avg_pool2d(cells, 3, stride=1, padding=1, count_include_pad=False)

        mean = local_mean(colours)
        covariance = local_mean(probs * colours) - local_mean(probs) * mean
        variance = (local_mean(colours * colours) - mean * mean).sum(1, keepdim=True)
        return covariance / (variance + _LEAST_VARIANCE)


def _colours(pixels: Tensor) -> Tensor:
    return (pixels.float() - _MID_GREY) / _COLOUR_UNIT


def _sampled(maps: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """Bilinear, as two matrix products."""
    cells = int(maps.shape[2])
    centres = torch.arange(cells, device=maps.device) + 0.5

    def weights(places: Tensor) -> Tensor:
        places = (places * cells).clamp(0.5, cells - 0.5)
        return (1 - (places[:, None, :, None] - centres).abs()).relu()

    return weights(ys) @ maps @ weights(xs).mT
