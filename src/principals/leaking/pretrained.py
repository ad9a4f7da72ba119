"""Pretrained image classifiers from the Hugging Face hub, as modules on [0, 1] pixels."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from principals.errors import PrincipalsError, require
from principals.support.progress import log
from principals.support.runtime import Device, pick_device

_UNCROPPED_FROM = 384  # ConvNeXT's processor, which ResNets share, warps from this size up
_LEVIT_CROP = 224 / 256
_TOLERANCE = 0.01  # mean difference from the processor's own output, as a share of its range


def is_hub_name(name: str) -> bool:
    """Whether `name` is `owner/model` or a folder with one, rather than a file."""
    if Path(name).exists():
        return (Path(name) / "config.json").exists()
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", name)) and not name.endswith(
        (".safetensors", ".onnx")
    )


class HubClassifier(nn.Module):
    """A classifier behind its own preprocessing, so that gradients reach the caller's pixels."""

    def __init__(self, name: str, device: Device = "auto") -> None:
        super().__init__()
        hub = require("transformers", "pretrained")
        try:
            classifiers = hub.AutoModelForImageClassification
            self.net = classifiers.from_pretrained(name, use_safetensors=True)
            settings, _ = hub.ImageProcessingMixin.get_image_processor_dict(name)
            side = settings.get("size") or getattr(self.net.config, "image_size", None)
            size = {"size": side} if side else {}
            processor = hub.AutoImageProcessor.from_pretrained(name, **size)
        except (OSError, ValueError, ImportError) as error:
            reason = str(error).strip().splitlines()[0]
            raise PrincipalsError(f"cannot load {name}: {reason}") from None
        self.preprocessing = Preprocessing(processor)
        if self.preprocessing.error() > _TOLERANCE:
            log.warning("%s resizes or crops in a way that is only approximated here", name)
        self.eval().requires_grad_(False).to(pick_device(device))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.preprocessing(x)).logits


class Preprocessing(nn.Module):
    """A differentiable copy of a hub model's image processor.

    Scaling, normalisation and channel order make up one affine map of each pixel's colour. It is
    measured on flat pictures, so no processor's own settings for those need to be understood.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()
        self.processor = processor
        colours = torch.cat([torch.zeros(1, 3), torch.eye(3)])  # black, red, green and blue
        flat = self._processed(colours[..., None, None].expand(4, 3, 64, 64))
        centres = flat[..., flat.shape[2] // 2, flat.shape[3] // 2]  # (4, channels)
        self.register_buffer("bias", centres[0].clone())
        self.register_buffer("weight", (centres[1:] - centres[0]).T[..., None, None].contiguous())

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(-1, 3, -1, -1)
        size, crop = self._geometry(x.shape[2], x.shape[3])
        if size != x.shape[2:]:
            linear = self.processor.resample == Image.Resampling.BILINEAR
            x = F.interpolate(x, size, mode="bilinear" if linear else "bicubic", antialias=True)
        top, left = (size[0] - crop[0]) // 2, (size[1] - crop[1]) // 2
        # Negative padding crops.
        x = F.pad(x, (-left, crop[1] + left - size[1], -top, crop[0] + top - size[0]))
        return F.conv2d(x.clamp(0, 1), self.weight, self.bias)

    def error(self) -> float:
        """How far this is from the processor itself, on a smooth picture that is not square."""
        waves = torch.sin(torch.arange(3 * 6 * 9.0).square()).view(1, 3, 6, 9) / 2 + 0.5
        x = F.interpolate(waves, (96, 144), mode="bilinear")
        ours, theirs = self(x), self._processed(x)
        if ours.shape != theirs.shape:
            return 1.0
        return float((ours - theirs).abs().mean() / (theirs.max() - theirs.min()))

    def _processed(self, x: Tensor) -> Tensor:
        arrays = (255 * x).round().byte().permute(0, 2, 3, 1).numpy()
        images = [Image.fromarray(np.ascontiguousarray(array)) for array in arrays]
        return self.processor(images, return_tensors="pt")["pixel_values"].float()

    def _geometry(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size after resizing, and that of the central part which is then kept."""
        processor, size, crop = self.processor, (height, width), None
        family = type(processor).__name__
        if processor.do_resize:
            share = _LEVIT_CROP if family.startswith("Levit") else getattr(processor, "crop_pct", 1)
            share, short = share or 1, processor.size.get("shortest_edge")
            if not short:
                size = int(processor.size["height"] / share), int(processor.size["width"] / share)
            elif family.startswith("ConvNext") and short >= _UNCROPPED_FROM:
                size = short, short
            else:
                side, least = int(short / share), min(size)
                size = side * height // least, side * width // least
                crop = (short, short) if family.startswith("ConvNext") else None
        if getattr(processor, "do_center_crop", False):
            crop = processor.crop_size["height"], processor.crop_size["width"]
        return size, crop or size
