"""Known defects that the user supplies, and where in each picture the defect is."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from principals.data import splits, truth
from principals.data.discovery import Data, find
from principals.data.input_spec import InputSpec
from principals.data.sources import ImageFiles, Source
from principals.errors import PrincipalsError
from principals.explaining.regions import locate
from principals.fitting.sample import Sample
from principals.methods import Method
from principals.model import Model
from principals.nn import Frontend
from principals.support.progress import log


def read(data: Data, spec: Method, input_spec: InputSpec, frontend: Frontend) -> Sample:
    """As many of the pictures as there is room for, but not the masks that lie among them."""
    sources = find(data, "train", channels=spec.channels)
    is_mask = [_is_mask(source, at) for source in sources for at in source.indices()]
    pictures = np.flatnonzero(np.logical_not(is_mask))
    if not len(pictures):
        raise PrincipalsError("the outliers are all masks")
    chosen = pictures[splits.evenly(len(pictures), max(16, spec.room // 2))]
    return Sample.read(splits.take(sources, chosen), input_spec, frontend)


def _is_mask(source: Source, at: int) -> bool:
    return isinstance(source, ImageFiles) and source.paths[at].stem.endswith(truth.SUFFIX)


def places(bad: Sample, fit_locator: Callable[[], Model]) -> Tensor:
    """(N, 1, H, W): each defect's own mask or, with none, the hottest place in a locator's heat."""
    masks, unknown = torch.zeros(len(bad.items), 1, *bad.images.shape[2:]), []
    size = masks.shape[2], masks.shape[3]
    files = truth.masks_of(Path(i.path) for i in bad.items if isinstance(i.source, ImageFiles))
    for row, item in enumerate(bad.items):
        if file := files.get(Path(item.path)):
            masks[row, 0] = truth.coverage(file, item, size)
        else:
            unknown.append(row)
    if not unknown:
        return masks
    log.info("%d outliers have no mask, so pretrained features will locate them", len(unknown))
    try:
        locator = fit_locator()
    except PrincipalsError as error:
        log.warning("learning from those as whole pictures, which teaches less: %s", error)
        return masks
    for row in unknown:
        (heat,) = locator.heatmap(bad.images[row, None].float().clamp(0, 1))
        if not (found := locate(heat, locator.threshold)).everywhere:
            masks[row, 0] = torch.from_numpy(found.labels == found.numbers[0])
    return masks
