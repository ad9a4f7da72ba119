"""PyTorch's DataLoader and Dataset as sources. Labels that come with the images are ignored."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from principals.data.sources import InMemory, Source, Stream
from principals.errors import PrincipalsError

_IMAGE_KEYS = ("image", "images", "img", "pixel_values")


def loader_source(data: DataLoader[Any] | Dataset[Any], fps: float | None) -> Source:
    """The images in the loader's order, which is drawn once so that splits stay apart."""
    loader = data if isinstance(data, DataLoader) else DataLoader(data, collate_fn=_listed)
    if loader.batch_sampler is None:
        return Stream(name="loader", images=unbatched(loader), fps=fps)
    if isinstance(loader.dataset, IterableDataset):
        images = (image for batch in loader for image in _images_of(batch))
        return Stream(name="loader", images=images, fps=fps)
    order = [index for batch in loader.batch_sampler for index in batch]
    if not order:
        raise PrincipalsError("the loader has no images")
    return InMemory(name="loader", images=_Samples(loader, order), fps=fps)


def unbatched(items: Iterable[Any]) -> Iterator[Any]:
    """Single images from an iterator of images, of 4-D batches, or of either with labels."""
    for item in items:
        images = _images_of(item)
        yield from images if getattr(images, "ndim", 0) == 4 else [images]


class _Samples(Sequence[Any]):
    """A loader's images, fetched one at a time when they are wanted."""

    def __init__(self, loader: DataLoader[Any], order: list[Any]) -> None:
        self.loader, self.order = loader, order

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, at: Any) -> Any:
        images = _images_of(self.loader.collate_fn([self.loader.dataset[self.order[at]]]))
        is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) > 2
        return _images_of(images[0]) if is_batch else images


def _listed(samples: list[Any]) -> list[Any]:
    return [[_images_of(sample) for sample in samples]]


def _images_of(item: Any) -> Any:
    if isinstance(item, Mapping):
        return next((item[key] for key in _IMAGE_KEYS if key in item), item)
    return item[0] if isinstance(item, list | tuple) and item else item
