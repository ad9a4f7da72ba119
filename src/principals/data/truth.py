"""Where the defects are: the mask of each anomalous picture."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from principals.data.folders import media_files
from principals.data.labels import MASK_FOLDERS
from principals.data.masks import read_mask
from principals.data.reader import Item
from principals.data.sources import ImageFiles, Source
from principals.errors import PrincipalsError

SUFFIX = "_mask"
_SHAPE_TOLERANCE = 0.03  # between the proportions of a mask and its picture, for rounded sizes


def with_masks(sources: Sequence[Source], folder: Path | None) -> list[Source]:
    """Give anomalous image files the masks in `folder`, or else those that lie beside them.

    The mask of `scratch/7.jpg` is called `7` or `7_mask`, and lies in `scratch/` or at the top.
    """
    if folder and not folder.is_dir():
        raise PrincipalsError(f"{folder}: no such folder of masks")
    index, found = cache(_by_name), list(sources)
    for at, source in enumerate(sources):
        if not isinstance(source, ImageFiles) or source.anomalous is not True:
            continue
        home = Path(source.name).absolute()
        if root := folder or (None if source.masks else _beside(home)):
            masks = [_matching(path, root, index(root)) for path in source.paths]
            found[at] = replace(source, masks={n: mask for n, mask in enumerate(masks) if mask})
    _check_one_picture_each(found)
    if folder and not has_masks(found):
        raise PrincipalsError(
            f"no mask in {folder} belongs to an anomalous picture; call that of 7.jpg 7_mask.png"
        )
    return found


def has_masks(sources: Sequence[Source]) -> bool:
    """Whether any picture has one."""
    return any(isinstance(source, ImageFiles) and source.masks for source in sources)


def masks_of(pictures: Iterable[Path]) -> dict[Path, Path]:
    """Each picture's mask: NAME_mask.png in its folder, or where `with_masks` would find it."""
    beside, index, found = cache(_beside), cache(_by_name), {}
    for picture in pictures:
        if (own := picture.with_name(f"{picture.stem}{SUFFIX}.png")).is_file():
            found[picture] = own
        elif (root := beside(picture.absolute().parent)) and (
            mask := _matching(picture, root, index(root))
        ):
            found[picture] = mask
    return found


def mask_file(item: Item) -> Path | None:
    """None for a normal picture, and for an anomalous one that has no mask."""
    if isinstance(item.source, ImageFiles) and item.anomalous:
        return item.source.masks.get(item.position)
    return None


def defects(item: Item, size: tuple[int, int]) -> NDArray[np.bool_] | None:
    """The picture's mask at `size`, if it has one."""
    file = mask_file(item)
    return (coverage(file, item, size) > 0.5).numpy() if file else None


def coverage(file: Path, item: Item, size: tuple[int, int]) -> Tensor:
    """How much of each pixel of the picture, at `size`, the mask in `file` marks."""
    try:
        mask = read_mask(file)
    except PrincipalsError as error:
        raise PrincipalsError(f"cannot read the mask {file}: {error}") from None
    (height, width), (rows, columns) = item.size, mask.shape
    if abs(rows * width / (columns * height) - 1) > _SHAPE_TOLERANCE:
        raise PrincipalsError(
            f"the mask {file} is {rows}x{columns}, which does not fit its {height}x{width} picture"
        )
    if mask.shape == size:
        return mask
    return F.interpolate(mask[None, None].float(), size, mode="bilinear", antialias=True)[0, 0]


def _check_one_picture_each(sources: Sequence[Source]) -> None:
    owners = dict[Path, Path]()
    for source in (source for source in sources if isinstance(source, ImageFiles)):
        for at, mask in source.masks.items():
            if (owner := owners.setdefault(mask, source.paths[at])) != source.paths[at]:
                raise PrincipalsError(f"the mask {mask} fits both {owner} and {source.paths[at]}")


def _beside(home: Path) -> Path | None:
    """A folder of masks with a part for this type of defect, as `ground_truth` in MVTec-AD."""
    roots = (parent / name for parent in home.parents[:2] for name in MASK_FOLDERS)
    return next((root for root in roots if any((root / home.name).glob("*.*"))), None)


def _by_name(root: Path) -> dict[str, list[Path]]:
    masks = defaultdict[str, list[Path]](list)
    for file in media_files(root):
        masks[file.stem.removesuffix(SUFFIX)].append(file)
    return masks


def _matching(picture: Path, root: Path, masks: dict[str, list[Path]]) -> Path | None:
    """The mask whose folders within `root` are the picture's own last folders, deepest first."""
    own, fitting = picture.absolute().parent.parts, {}
    for mask in masks.get(picture.stem, ()):
        folders = mask.parent.relative_to(root).parts
        if own[len(own) - len(folders) :] == folders and mask.resolve() != picture.resolve():
            fitting[len(folders)] = mask
    return fitting[max(fitting)] if fitting else None
