"""Small seeded data sets."""

import gzip
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from principals.methods.autoencoder import AutoEncoding
from principals.support.runtime import pick_device

DEVICE = pick_device()  # where there is a GPU, the suite runs on it


def rings(count, seed=0, size=(16, 16), channels=1):
    """Whole images: a ring whose place and radius vary, as uint8 (N, H, W, C)."""
    rng = np.random.default_rng(seed)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    cy, cx, radius = rng.normal(0, 0.03, (3, count, 1, 1))
    ring = np.exp(-(((np.hypot(y - cy, x - cx) - 0.6 - radius) / 0.18) ** 2))
    tint = np.array([1.0, 0.8, 0.6])[:channels]
    grain = rng.normal(0, 0.01, (count, *size, 1))
    return (255 * (0.15 + 0.7 * ring[..., None] * tint + grain).clip(0, 1)).astype(np.uint8)


def bars(count, seed=0, size=(16, 16), channels=1):
    """Something else: an upright bar."""
    rng = np.random.default_rng(seed)
    offset = np.linspace(-1, 1, size[1]) - rng.uniform(-0.3, 0.3, (count, 1, 1))
    bar = np.broadcast_to(np.exp(-((offset / 0.35) ** 2))[..., None], (count, *size, channels))
    return (255 * (0.15 + 0.7 * bar)).astype(np.uint8)


def parts(count, seed=0):
    """Aligned colour parts, 64x96."""
    return rings(count, seed, (64, 96), 3)


def stained(images, top=26, left=60):
    spoiled = images.copy()
    spoiled[:, top : top + 12, left : left + 12] = (20, 60, 250)
    return spoiled


def floats(images):
    return (torch.tensor(images).permute(0, 3, 1, 2) / 255).to(DEVICE)


def footage(frames, seed=0, speed=1.0):
    """Three dark figures crossing a 48x64 yard, as uint8 (N, H, W, 3)."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:48, :64]
    clip = np.tile(0.65 + 0.1 * np.sin(x / 5) * np.cos(y / 7), (frames, 1, 1))
    for row, pace in zip((10, 24, 38), (0.5, -0.5, 0.5 * speed), strict=True):
        column = rng.uniform(0, 64) + pace * np.arange(frames)[:, None, None]
        clip -= 0.5 * np.exp(-((((x - column + 32) % 64 - 32) / 3) ** 2) - ((y - row) / 5) ** 2)
    clip += rng.normal(0, 0.003, clip.shape)
    return (255 * clip.clip(0, 1)).astype(np.uint8)[..., None].repeat(3, 3)


def write_images(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for at, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(folder / f"{at}{suffix}")
    return folder


def write_video(path, frames, fps=10, rotation=0, options=None):
    """Losslessly."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream("png" if path.suffix != ".mkv" else "ffv1", rate=fps)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        stream.cctx.pix_fmt = "rgb24" if path.suffix != ".mkv" else "bgr0"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        file.mux(stream.encode())
    return path


def write_digits(root, train=20, test=10):
    """Ten classes of rings and bars, laid out as MNIST is."""
    (root / "mnist").mkdir(parents=True)
    for name, each in (("train", train), ("t10k", test)):
        kinds = [(rings, bars)[label % 2](each, label + each, (28, 28)) for label in range(10)]
        images = np.concatenate([np.roll(kind, label, 1) for label, kind in enumerate(kinds)])
        labels = np.arange(10, dtype=np.uint8).repeat(each)
        header = np.array([2051, len(images), 28, 28, 2049, len(images)], ">i4").tobytes()
        files = {
            "images-idx3": header[:16] + images.tobytes(),
            "labels-idx1": header[16:] + labels.tobytes(),
        }
        for part, content in files.items():
            (root / f"mnist/{name}-{part}-ubyte.gz").write_bytes(gzip.compress(content))
    return root


def autoencoding(method="ae", defence="none", channels=1, side=16, width=4, **settings):
    shape = {"kind": "whole", "channels": channels, "size": (side, side), "width": width}
    return AutoEncoding(method=method, defence=defence, **shape, **settings)


def write_dinov2(folder, width=48, depth=3, cell=14, offset=0.0):
    """A small DINOv2 with random weights, in the hub's layout."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape, scale=0.02):
        return scale * torch.randn(shape, generator=generator)

    weights = {
        "embeddings.cls_token": drawn(1, 1, width),
        "embeddings.position_embeddings": drawn(1, 1 + 16, width),
        "embeddings.patch_embeddings.projection.weight": drawn(width, 3, cell, cell),
        "embeddings.patch_embeddings.projection.bias": drawn(width, scale=offset),
    }
    layers = [f"attention.attention.{name}" for name in ("query", "key", "value")]
    for block in (f"encoder.layer.{at}" for at in range(depth)):
        for name in (*layers, "attention.output.dense", "mlp.fc1", "mlp.fc2"):
            weights[f"{block}.{name}.weight"] = drawn(width, width, scale=width**-0.5)
            weights[f"{block}.{name}.bias"] = drawn(width)
        for at in (1, 2):
            weights[f"{block}.norm{at}.weight"] = 1 + drawn(width)
            weights[f"{block}.norm{at}.bias"] = drawn(width)
            weights[f"{block}.layer_scale{at}.lambda1"] = 0.3 + drawn(width)
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": depth}
    config |= {"num_attention_heads": 2, "mlp_ratio": 1, "patch_size": cell}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
