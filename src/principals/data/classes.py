"""The ten-class sets: MNIST, Fashion-MNIST and CIFAR-10, as uint8 images and labels."""

import gzip
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from principals.data.downloads import data_root, fetch, fetch_archive
from principals.errors import PrincipalsError

Labelled = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # (N, C, H, W) and (N,)

CLASS_SETS = ("mnist", "fashion-mnist", "cifar10")

_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
_IDX_SETS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432 "
        "9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe "
        "bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310",
    ),
}
_DEBIAN = Path("/usr/share/datasets")  # where the package dataset-fashion-mnist installs


def read_classes(name: str, split: str) -> Labelled:
    """All of one split, `train` or `test`."""
    return _read(data_root(), name, split)


@lru_cache(maxsize=4)
def _read(root: Path, name: str, split: str) -> Labelled:
    try:
        return _cifar(root, split) if name == "cifar10" else _idx(root, name, split)
    except PrincipalsError:
        raise
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise PrincipalsError(f"the {name} files under {root} are damaged: {error}") from None


def _idx(root: Path, name: str, split: str) -> Labelled:
    folder = root / name
    if not folder.exists() and (_DEBIAN / name).exists():
        folder = _DEBIAN / name
    url, sums = _IDX_SETS[name]
    fetch(folder, {f: f"md5:{s}" for f, s in zip(_IDX_FILES, sums.split(), strict=True)}, url)
    names = _IDX_FILES[:2] if split == "train" else _IDX_FILES[2:]
    images, labels = (gzip.decompress((folder / file).read_bytes()) for file in names)
    classes = np.frombuffer(labels, np.uint8, offset=8)
    return np.frombuffer(images, np.uint8, offset=16).reshape(len(classes), 1, 28, 28), classes


def _cifar(root: Path, split: str) -> Labelled:
    folder = root / "cifar-10-batches-bin"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    fetch_archive(folder, url, "md5:c32a1d4ab5d03f1284b67883e8d87530")
    files = sorted(folder.glob("data_batch_*.bin" if split == "train" else "test_batch.bin"))
    rows = np.concatenate([np.fromfile(file, np.uint8).reshape(-1, 3073) for file in files])
    return rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0]
