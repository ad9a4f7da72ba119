"""The principal components of a data set, in memory that does not grow with its images."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from principals.data import splits
from principals.data.discovery import Data, find
from principals.data.reader import stills
from principals.data.survey import survey, working_size
from principals.errors import PrincipalsError
from principals.nn import Frontend
from principals.support import storage
from principals.support.options import Size, parse_size
from principals.support.runtime import Device, pick_device, seeded

FORMAT = 1
DEFAULT_DIM = 800
MAX_SIDE = 112  # the supplement's size for ImageNet and CASIA
MAX_BASIS_VALUES = 1 << 29
_COVARIANCE_FEATURES = 4096  # up to this many values an image, form the covariance
_CHUNK_VALUES = 1 << 23  # and where all images fit in one chunk, decompose them directly
_POWER_ITERATIONS = 4


@dataclass(frozen=True)
class Basis:
    """Principal directions of images flattened in (C, H, W) order, largest variance first."""

    mean: Tensor  # (C, H, W)
    vectors: Tensor  # (d, D), orthonormal rows
    variances: Tensor  # (d,)
    total_variance: float
    images: int

    @property
    def captured(self) -> float:
        """The share of the variance that these components hold."""
        return float(self.variances.sum()) / self.total_variance if self.total_variance else 1.0

    @property
    def frontend(self) -> Frontend:
        """Brings images to this basis's size."""
        return Frontend(self.mean.shape[0], (self.mean.shape[1], self.mean.shape[2]))

    def to(self, device: torch.device) -> Basis:
        """The same, on a device."""
        mean, vectors, variances = (t.to(device) for t in (self.mean, self.vectors, self.variances))
        return Basis(mean, vectors, variances, self.total_variance, self.images)

    def needs(self, dim: int) -> None:
        """Refuse to use more components than there are."""
        if not 0 < dim <= len(self.vectors):
            raise PrincipalsError(f"this needs {dim} components; the basis has {len(self.vectors)}")

    def project(self, x: Tensor, dim: int) -> Tensor:
        """The nearest images that differ from the mean only along the first `dim` components."""
        self.needs(dim)
        top = self.vectors[:dim]
        return self.mean + ((x - self.mean).flatten(1) @ top.T @ top).view(x.shape)

    def beta(self, directions: Tensor) -> Tensor:
        """(B, d): the share of each direction's energy along each component. Alpha is its sum."""
        rows = directions.flatten(1)
        rows = rows / rows.abs().amax(1, keepdim=True)  # tiny gradients would underflow if squared
        return (rows @ self.vectors.T).square() / rows.square().sum(1, keepdim=True)

    def sample(self, data: Data, count: int) -> Tensor:
        """Some images of `data`, at this basis's size."""
        return torch.cat(list(stills(find(data), self.frontend.convert, count)))

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, atomically."""
        storage.check_output(path, "basis")
        meta = {"total_variance": self.total_variance, "images": self.images, "order": "CHW"}
        tensors = {"mean": self.mean, "vectors": self.vectors, "variances": self.variances}
        storage.write_container(path, "basis", FORMAT, meta, tensors)

    @classmethod
    def load(cls, path: storage.PathLike) -> Basis:
        """Read what `save` wrote."""
        _, meta, tensors = storage.read_container(path, "basis", FORMAT)
        with storage.blaming(path):
            basis = cls(**tensors, total_variance=meta["total_variance"], images=meta["images"])
            if basis.vectors.shape != (len(basis.variances), basis.mean.numel()):
                raise ValueError("its parts do not fit together")
        return basis


def frontend_for(data: Data, size: Size | None) -> Frontend:
    """The data's own size and channels, up to about 112x112 unless `size` says otherwise."""
    seen, chosen = survey(find(data, "train")), None if size is None else parse_size(size)
    if chosen is None and math.prod(seen.size) <= MAX_SIDE**2:
        chosen = seen.size
    shape = chosen if isinstance(chosen, tuple) else working_size(seen.size, chosen or MAX_SIDE, 1)
    return Frontend(seen.channels, shape)


def fit_basis(
    data: Data,
    dim: int = DEFAULT_DIM,
    size: Size | None = None,
    seed: int = 0,
    device: Device = "auto",
) -> Basis:
    """PCA of the training images in `data`: exact when they are small or few, else randomised."""
    sources, where = find(data, "train"), pick_device(device)
    frontend, total = frontend_for(sources, size), splits.size(sources)
    shape = (frontend.channels, *frontend.size)

    def chunks() -> Iterator[Tensor]:
        held: list[Tensor] = []
        for x in stills(sources, frontend.convert):
            held.append(x.flatten(1))
            if sum(part.numel() for part in held) >= _CHUNK_VALUES:
                yield torch.cat(held).to(where)
                held = []
        if held:
            yield torch.cat(held).to(where)

    with seeded(seed, where):
        return decompose(chunks, shape, total, dim).to(torch.device("cpu"))


def decompose(
    chunks: Callable[[], Iterator[Tensor]], shape: tuple[int, ...], images: int, dim: int
) -> Basis:
    """PCA of the rows that each call of `chunks` yields anew."""
    features = math.prod(shape)
    dim = min(dim, features, images - 1)
    if dim < 1 or dim * features > MAX_BASIS_VALUES:
        raise PrincipalsError(
            "a basis needs two images or more, and holds from one component to 2 GiB of them"
        )
    if images < features and images * features <= _CHUNK_VALUES:
        rows = torch.cat(list(chunks()))
        mean = rows.mean(0)
        _, singular, vectors = torch.linalg.svd(rows - mean, full_matrices=False)
        energies, total = singular.square(), float(singular.square().sum())
    elif features <= _COVARIANCE_FEATURES:
        scatter, mean, total = _scatter(chunks(), None)
        energies, columns = torch.linalg.eigh(scatter, UPLO="L")
        energies, vectors = energies.flip(0), columns.flip(1).T
    else:
        probe = torch.randn(features, min(features, dim + dim // 10 + 10))
        for _ in range(_POWER_ITERATIONS):
            probe = torch.linalg.qr(_scatter(chunks(), probe)[0]).Q
        product, mean, total = _scatter(chunks(), probe)
        energies, rotation = torch.linalg.eigh(probe.T @ product)
        energies, vectors = energies.flip(0), (probe @ rotation.flip(1)).T
    variances = energies[:dim].clamp(min=0) / (images - 1)
    return Basis(
        mean.view(shape), vectors[:dim].contiguous(), variances, total / (images - 1), images
    )


def _scatter(chunks: Iterator[Tensor], probe: Tensor | None) -> tuple[Tensor, Tensor, float]:
    """In one pass: the scatter matrix (its lower triangle, or times `probe`), mean and trace."""
    first = next(chunks)
    shift, features = first.mean(0), first.shape[1]  # near the mean, so that little cancels
    probe = None if probe is None else probe.to(first.device)
    result = first.new_zeros(features, features if probe is None else probe.shape[1])
    sums, energy, count = torch.zeros_like(shift), 0.0, 0
    for chunk in itertools.chain([first], chunks):
        rows = chunk - shift
        if probe is not None:
            result.addmm_(rows.T, rows @ probe)
        else:
            for top in range(0, features, 512):
                end = top + 512
                result[top:end, :end].addmm_(rows[:, top:end].T, rows[:, :end])
        sums, count = sums + rows.sum(0), count + len(rows)
        energy += float(rows.square().sum())
    offset = sums / count
    result.addr_(offset, offset if probe is None else offset @ probe, alpha=-count)
    return result, shift + offset, energy - count * float(offset.square().sum())
