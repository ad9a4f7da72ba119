"""Pretrained image classifiers from the Hugging Face hub, as modules on [0, 1] pixels."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn

from principals.errors import PrincipalsError, require
from principals.nn import Frontend
from principals.support.runtime import Device, pick_device


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/model` or a folder with one, rather than a file."""
    if Path(name).exists():
        return (Path(name) / "config.json").exists()
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", name)) and not name.endswith(
        (".safetensors", ".onnx")
    )


class Pretrained(nn.Module):
    """Resizes and normalises inside the module, so that gradients reach the caller's pixels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, device: Device = "auto") -> None:
        super().__init__()
        hub = require("transformers", "pretrained")
        try:
            classifiers = hub.AutoModelForImageClassification
            self.net = classifiers.from_pretrained(name, use_safetensors=True)
            settings, _ = hub.ImageProcessingMixin.get_image_processor_dict(name)
        except (OSError, ValueError) as error:
            raise PrincipalsError(f"cannot load {name}: {str(error).splitlines()[0]}") from None
        side = getattr(self.net.config, "image_size", 224)
        self.frontend = Frontend(3, (side, side))
        for buffer, key in (("mean", "image_mean"), ("deviation", "image_std")):
            self.register_buffer(buffer, torch.tensor(settings.get(key, [0.5] * 3)).view(3, 1, 1))
        self.eval().requires_grad_(False).to(pick_device(device))

    def forward(self, x: Tensor) -> Tensor:
        return self.net((self.frontend(x) - self.mean) / self.deviation).logits
