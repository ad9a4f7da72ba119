"""Heat and outlines, drawn on the picture itself."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from principals.support.pictures import colour
from principals.verdicts import Scores

_OPACITY = 0.45  # of the hottest heat, which must leave the defect visible
_OUTLINE = (255, 235, 0)
_FRAME = (230, 20, 30)


def draw(
    picture: Image.Image,
    heat: Scores,
    scale: tuple[float, float],
    marked: NDArray[np.bool_] | None,
    flagged: bool,
) -> Image.Image:
    """Tint what is hot, outline the `marked` cells, and frame the picture if it is `flagged`."""
    from scipy import ndimage

    def enlarged(cells: Image.Image) -> Image.Image:
        return cells.resize(picture.size, Image.Resampling.BILINEAR)

    def as_mask(share: NDArray[np.floating] | NDArray[np.bool_]) -> Image.Image:
        return enlarged(Image.fromarray((255 * share).astype(np.uint8)))

    warmth = (2 * (heat - scale[0]) / max(scale[1] - scale[0], 1e-30) - 1).clip(0, 1)
    drawn, line = picture.convert("RGB"), max(1, round(max(picture.size) / 250))
    drawn.paste(enlarged(colour(heat, scale)), mask=as_mask(_OPACITY * np.sqrt(warmth)))
    if marked is not None:
        inside = np.asarray(as_mask(marked)) > 127
        outline = ndimage.maximum_filter(inside, 2 * line + 1) & ~inside
        drawn.paste(_OUTLINE, mask=Image.fromarray(outline))
    if flagged:
        frame = np.ones(picture.size[::-1], bool)
        frame[line:-line, line:-line] = False
        drawn.paste(_FRAME, mask=Image.fromarray(frame))
    return drawn
