"""Finds the image that a path means, although it is that of another machine."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from ...errors import UserError
from ...files import absolute
from ..images import is_image
from .folder import ExportFolder
from .names import UPLOAD_PREFIX, as_parts, folded

Ending = tuple[str, ...]


def image_as_written(stated: object, folder: Path) -> Path | None:
    """The image at a path that is absolute, or starts from `folder`."""
    path = absolute(folder.joinpath(*as_parts(stated)))
    return path if is_image(path) and path.is_file() else None


class ImageIndex:
    """Of some of an export's `images`. A look-up takes no longer if thousands share a name."""

    def __init__(self, export: ExportFolder, images: Iterable[Path]) -> None:
        self.export, self.images = export, list(images)
        self._below: dict[Ending, dict[Path, list[Path]]] = {}

    @cached_property
    def _by_ending(self) -> dict[Ending, list[Path]]:
        """Each image under every ending of its path, with and without its suffix."""
        index = defaultdict(list)
        for image in self.images:
            *folders, name = map(folded, self.export.name_of(image).parts)
            stem = folded(image.stem)
            # An image that is embedded in a label file is listed by the name that it once had.
            names = [name] if is_image(image) else [f"{stem}.jpg", f"{stem}.jpeg", f"{stem}.png"]
            for start in range(len(folders) + 1):
                for last in (stem, *names):
                    index[*folders[start:], last].append(image)
        return index

    @cached_property
    def _folder_names(self) -> set[str]:
        return {folded(self.export.name_of(image).parent.name) for image in self.images}

    def find(self, stated: object, near: Path) -> Path | None:
        """The image whose path ends most like `stated`, and then lies closest to `near`."""
        *folders, name = map(folded, as_parts(stated) or ("",))
        spellings = (name, folded(unquote(name)), UPLOAD_PREFIX.sub("", name))
        # An image that is missing from clip1/ is not the one of that name in clip2/.
        must_match = 1 if folders and folders[-1] in self._folder_names else 0
        for start in range(len(folders) + 1 - must_match):
            for spelling in spellings:
                if (ending := (*folders[start:], spelling)) in self._by_ending:
                    return self._closest(ending, near)
        return None

    def _closest(self, ending: Ending, near: Path) -> Path:
        found = self._by_ending[ending]
        if len(found) > 1:
            if ending not in self._below:
                self._below[ending] = defaultdict(list)
                for image in found:
                    for parent in image.parents:
                        self._below[ending][parent].append(image)
            found = next(filter(None, map(self._below[ending].get, [near, *near.parents])), found)
        if len(found) > 1:
            raise UserError(f"it could mean {self.export.either(*found[:2])}")
        return found[0]


@lru_cache(2)
def index_of(export: ExportFolder) -> ImageIndex:
    """Of all its images, which many COCO files or lists then share."""
    return ImageIndex(export, export.images)
