"""Pictures for people to look at, and folders to put them in that never overwrite an input."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from torch import Tensor

from principals.errors import PrincipalsError
from principals.support.outputs import png_kind, png_mark
from principals.support.storage import atomic

# From cold to hot. The middle stop is the threshold of a certified model.
_STOPS = np.array([(8, 8, 40), (40, 70, 160), (225, 225, 225), (245, 140, 30), (190, 10, 20)])


def to_image(x: Tensor) -> Image.Image:
    """A (C, H, W) tensor in [0, 1], at 8 bits."""
    pixels = torch.stack(
        [plane.clamp(0, 1).mul_(255).round_().byte() for plane in x.detach()]
    ).cpu()
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())


def colour(heat: NDArray[np.float32], scale: tuple[float, float]) -> Image.Image:
    """A heat map on a fixed colour scale, so that any two of one model can be compared."""
    share = (heat - scale[0]) / max(scale[1] - scale[0], 1e-30)
    image = Image.fromarray((share.clip(0, 1) * 255).round().astype(np.uint8))
    stops = np.linspace(0, 255, len(_STOPS))
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in _STOPS.T], 1)
    image.putpalette(palette.astype(np.uint8).tobytes())
    return image.convert("RGB")


class PictureFolder:
    """Names each PNG after its input, with a hash of the whole path so that none collide.

    A file of such a name is an earlier output. It is replaced unless it is marked as another kind.
    """

    def __init__(self, path: Path, inputs: Iterable[Path], kind: str = "heat map") -> None:
        target = path.resolve()
        if any(folder.resolve() == target for folder in {file.parent for file in inputs}):
            raise PrincipalsError(f"{path} holds inputs; write pictures to a folder of their own")
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.kind, self.mark = path, kind, PngImagePlugin.PngInfo()
        for key, text in png_mark(kind).items():
            self.mark.add_text(key, text)

    def save(self, image: Image.Image, source: str, *parts: int | str | None) -> Path:
        """Write the picture made from `source`. `parts` tell apart several of one source."""
        whole = str(Path(source).absolute()).encode(errors="surrogateescape")
        stem = re.sub(r"[^\w.-]+", "_", Path(source).stem).lstrip(".")[:48]
        file = self.path / f"{_joined([stem, hashlib.sha256(whole).hexdigest()[:12], *parts])}.png"
        if file.is_file() and (held := png_kind(file)) not in (None, self.kind):
            raise _refusal(file, f"an earlier {held}")
        return self._write(image, file)

    def _write(self, image: Image.Image, file: Path) -> Path:
        with atomic(file, durable=False) as scratch:
            image.save(scratch, compress_level=1, pnginfo=self.mark)
        return file


class PictureTree(PictureFolder):
    """Puts each PNG where its input lies below the folder that all `roots` share.

    These names could be anyone's, so a file is replaced only if it is marked as of the same kind.
    """

    def __init__(
        self, path: Path, inputs: Iterable[Path], roots: Iterable[Path], kind: str = "overlay"
    ) -> None:
        self.inputs = {file.resolve() for file in inputs}
        folders, target = [Path(os.path.abspath(root)) for root in roots], path.resolve()
        among_inputs = any(target.is_relative_to(folder.resolve()) for folder in folders)
        if among_inputs and any(file.is_relative_to(target) for file in self.inputs):
            raise PrincipalsError(f"{path} holds inputs; write pictures to a folder of their own")
        super().__init__(path, self.inputs, kind)
        self.root = Path(os.path.commonpath(folders or [Path.cwd()]))

    def save(self, image: Image.Image, source: str, *parts: int | str | None) -> Path:
        """Write the picture made from `source`. A video becomes a folder, and `parts` its files."""
        place = self.path / self._place(source)
        if name := _joined(parts):
            file = place / f"{name}.png"
        else:
            file = place.with_name(_png_name(place.name))
        if (real := file.resolve()) in self.inputs or real == Path(source).resolve():
            raise _refusal(file, "an input")
        if os.path.lexists(file) and not (file.is_file() and png_kind(file) == self.kind):
            raise _refusal(file, f"not an earlier {self.kind}")
        file.parent.mkdir(parents=True, exist_ok=True)
        return self._write(image, file)

    def _place(self, source: str) -> Path:
        if not os.path.lexists(source) and re.search(r"://|]$", source):  # a stream or a named set
            return Path(re.sub(r"[^\w-]+", "_", source).strip("_"))
        whole = Path(os.path.abspath(source))
        if whole.is_relative_to(self.root):
            return whole.relative_to(self.root)
        return Path("_", *whole.parts[1:])


def _png_name(name: str) -> str:
    """`a.png` stays as it is and `a.jpg` becomes `a.jpg.png`. No two names give the same one."""
    stem, dot, rest = name.partition(".")
    if rest == "png":
        return name
    return f"{name}.png" if dot else f"{stem}..png"


def _joined(parts: Iterable[int | str | None]) -> str:
    return "-".join(f"{p:06d}" if isinstance(p, int) else p for p in parts if p is not None)


def _refusal(file: Path, what: str) -> PrincipalsError:
    return PrincipalsError(f"will not overwrite {file}: it is {what}; choose another folder")
