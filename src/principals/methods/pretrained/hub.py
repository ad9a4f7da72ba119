"""A backbone's files, from a folder or from the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from principals.errors import PrincipalsError
from principals.support.progress import log

DEFAULT_BACKBONE = "facebook/dinov2-small"
PINNED = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-with-registers-small": "0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
    "microsoft/resnet-18": "65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
}
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_WAYS_OUT = (
    f"Pass --backbone FOLDER, a folder with its {_CONFIG} and {_WEIGHTS}, "
    "or use --method certified, which needs no download"
)


class Checkpoint(NamedTuple):
    """A folder in the hub's layout."""

    name: str  # the folder as it was given, or `owner/model@commit`
    folder: Path

    def config(self) -> dict[str, Any]:
        """What it says of its architecture."""
        try:
            return dict(json.loads((self.folder / _CONFIG).read_bytes()))
        except (TypeError, ValueError) as error:
            raise PrincipalsError(f"{self.folder / _CONFIG} is damaged: {error}") from None

    def weights(self) -> dict[str, Tensor]:
        """Its tensors as float32, by the names of a bare backbone."""
        try:
            tensors = load_file(self.folder / _WEIGHTS)
        except SafetensorError as error:
            raise PrincipalsError(f"{self.folder / _WEIGHTS} is damaged: {error}") from None
        prefix = f"{self.config().get('model_type')}."  # where a classifier keeps its backbone
        return {name.removeprefix(prefix): tensor.float() for name, tensor in tensors.items()}


def fetch(backbone: str | None) -> Checkpoint:
    """Find a folder, or download `owner/model[@revision]` unless it is in the hub's cache."""
    name = backbone or DEFAULT_BACKBONE
    if Path(name).is_dir():
        if missing := [file for file in (_CONFIG, _WEIGHTS) if not Path(name, file).is_file()]:
            raise PrincipalsError(f"the backbone's folder {name} has no {missing[0]}")
        return Checkpoint(name, Path(name))
    repository, _, revision = name.partition("@")
    folder = _download(repository, revision or PINNED.get(repository, "main"))
    return Checkpoint(f"{repository}@{folder.name}", folder)


def _download(repository: str, revision: str) -> Path:
    import huggingface_hub as hub

    try:
        cached = [
            hub.try_to_load_from_cache(repository, name, None, revision)
            for name in (_CONFIG, _WEIGHTS)
        ]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        # Unlike a download, this request is not tried again and again where nothing answers.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _CONFIG, revision=revision))
        log.info("downloading %s, once", repository)
        folder = Path(hub.hf_hub_download(repository, _CONFIG, revision=revision)).parent
        hub.hf_hub_download(repository, _WEIGHTS, revision=folder.name)
    except Exception as error:  # the hub passes on its HTTP client's errors, whichever that is
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise PrincipalsError(
            f"the backbone {repository} is not a folder, and could not be downloaded ({reason}). "
            + _WAYS_OUT
        ) from None
    return folder
