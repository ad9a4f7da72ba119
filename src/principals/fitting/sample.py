"""The pictures that a fit holds in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from principals.data import splits
from principals.data.input_spec import InputSpec
from principals.data.reader import Item, batches, length
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError
from principals.nn import Frontend
from principals.nn.frontend import resize
from principals.support.progress import track


@dataclass(frozen=True)
class Sample:
    """Training pictures at working size."""

    images: Tensor
    items: list[Item]
    failures: list[Failure]

    @classmethod
    def read(cls, sources: Sequence[Source], input_spec: InputSpec, frontend: Frontend) -> Sample:
        """Decode every picture of `sources`, on its own rather than in a window."""
        total, items, failures = splits.size(sources), list[Item](), list[Failure]()
        images = torch.empty(total, frontend.channels, *frontend.size, dtype=torch.float16)
        found = batches(
            sources,
            replace(input_spec, lags=(0.0,)),
            frontend.convert,
            marks=True,
            shrink=partial(resize, size=frontend.size),
        )
        for batch in track(found, "reading", total, length):
            if isinstance(batch, Failure):
                failures.append(batch)
            else:
                images[len(items) : len(items) + len(batch.items)] = batch.pixels
                items += batch.items
        if not items:
            raise PrincipalsError(f"no image could be read; for one, {failures[0]}")
        return cls(images[: len(items)], items, failures)

    def starts(self, stride: int) -> Tensor:
        """For each frame, where its unbroken run of frames begins."""
        starts = [0]
        for at, (before, item) in enumerate(pairwise(self.items), 1):
            follows = item.source is before.source and item.position - before.position == stride
            starts.append(starts[-1] if follows else at)
        return torch.tensor(starts)
