"""The scales at which a detector looks at an image, in training and at test alike."""

from collections.abc import Sequence
from dataclasses import dataclass

# In a set of very different images, the small ones would be blown up to the large ones' size.
MAX_ENLARGEMENT = 4.0


@dataclass(kw_only=True)
class Scales:
    """An object belongs to the finest level at which it fits, as in SNIP (Singh and Davis 2018).

    Args:
        size: an image's shorter side at the finest level.
        levels: the size of each level, as a share of that. The finest comes first.
        max_object: an object fits a level if its longer side has at most so many pixels there.
        largest_object: the longest side in the training data, over its image's shorter side.
        typical_side: the shorter side of the training images.
        same_pixel_size: every image is scaled as one of `typical_side` is, whatever its own size.
        tile: a level that is larger than a square of this side is cut into tiles.
    """

    size: int
    levels: Sequence[float] = (1.0,)
    max_object: int = 300
    largest_object: float = 1.0
    typical_side: int = 0
    same_pixel_size: bool = False
    tile: int = 1280

    def __post_init__(self) -> None:
        levels = list(self.levels)
        if not levels or levels != sorted(levels, reverse=True) or levels[-1] <= 0:
            raise ValueError(f"levels must be positive and falling, not {levels}")
        if self.same_pixel_size and self.typical_side < 1:
            raise ValueError(
                "same_pixel_size needs typical_side, the training images' shorter side"
            )
        if self.tile < 2 * self.max_object:
            raise ValueError(f"tile must be at least twice max_object, {self.max_object}")

    def reference_side(self, height: int, width: int) -> int:
        return self.typical_side if self.same_pixel_size else min(height, width)

    def factors(self, height: int, width: int) -> list[float]:
        """What each level multiplies this image's sides by, finest first."""
        finest = self.size / self.reference_side(height, width)
        return list(dict.fromkeys(min(finest * level, MAX_ENLARGEMENT) for level in self.levels))

    def factor_for(self, side: float, height: int, width: int) -> float:
        """That of the level which answers for an object of this longer side."""
        factors = self.factors(height, width)
        return next((factor for factor in factors if side * factor <= self.max_object), factors[-1])
