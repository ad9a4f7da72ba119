"""Made-up textures with made-up defects, and bottles turned at random: tasks for certified.py.

They stand in for the other categories of MVTec-AD. The defects are drawn by Pillow, and so have
other shapes than those that the detector trains on.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from principals.data import named, splits
from principals.data.reader import stills
from principals.methods.synthesis.drawing import (
    around,
    blur,
    coordinates,
    field,
    normal,
    rotated,
    uniform,
    warp,
)

SIDE, TRAINING, TESTING = 256, 150, 90


def colour(*values):
    return torch.tensor(values).view(1, 3, 1, 1)


def weave(x):
    u, v = (axis + 0.006 * field(x, 14) for axis in rotated(*coordinates(x), around(x, 0.04)))
    threads = (95 * u + uniform(x, 0, 7)).sin() * (80 * v + uniform(x, 0, 7)).sin()
    grey = 0.38 + 0.16 * threads * (1 + 0.35 * field(x, 70)) + 0.05 * field(x, 110)
    return (grey + 0.012 * field(x, 8)) * colour(1, 0.98, 0.95)


def mesh(x):
    u, v = rotated(*coordinates(x), around(x, 1.5))
    gaps = ((26 * (u + slope * v) + uniform(x, 0, 7)).sin().abs() for slope in (1.7, -1.7))
    wire = (7 * (0.42 - torch.minimum(*gaps))).sigmoid()
    return (0.55 + 0.03 * field(x, 3)).lerp(0.2 + 0.05 * field(x, 60), wire)


def wood(x):
    cells = (2, 14), (5, 70), (24, 200)
    grain = sum(F.interpolate(torch.randn(len(x), 1, *n), SIDE, mode="bicubic") for n in cells)
    light = 1 + grain * uniform(x, 0.03, 0.06) + around(x, 0.08)
    return light * colour(0.7, 0.5, 0.33) + 0.015 * normal(x, 3)


def leather(x):
    light = 1 + 0.09 * field(x, 90) + 0.05 * field(x, 160) + 0.02 * field(x, 12) + around(x, 0.07)
    return light * colour(0.42, 0.24, 0.16)


def tile(x):
    blotches = (3 * (field(x, 45) + 0.7 * field(x, 90) - 0.7)).sigmoid()
    return (0.52 - 0.24 * blotches + 0.02 * field(x, 6)) * colour(0.97, 1, 0.97)


TEXTURES = {texture.__name__: texture for texture in (weave, mesh, wood, leather, tile)}


def mask(shape, rng):
    draw = ImageDraw.Draw(image := Image.new("L", (2 * SIDE, 2 * SIDE)))
    centre = complex(*rng.uniform(80, 430, 2))
    if shape == "line":
        headings = rng.uniform(0, 7) + rng.normal(0, 0.35, rng.integers(8, 19)).cumsum()
        points = centre + 9 * np.exp(1j * headings).cumsum()
        draw.line([(p.real, p.imag) for p in points], 255, int(rng.integers(3, 7)))
    else:
        radius = rng.uniform(*((7, 13) if shape == "dot" else (18, 38)))
        points = centre + radius * rng.uniform(0.6, 1.3, 11) * np.exp(1j * np.linspace(0, 6, 11))
        draw.polygon([(p.real, p.imag) for p in points], 255)
    inside = F.avg_pool2d(torch.tensor(np.array(image))[None, None] / 255, 2)
    return blur(inside, 2 if shape == "blob" else 0.6)


def damaged(x, turn, rng):
    """A crack, a thread, a hole, a stain, a smooth spot or a tear, in turn."""
    mean = x.mean((2, 3), keepdim=True).expand_as(x)
    shape, filling = (
        ("line", 0.3 * x),
        ("line", 0.5 + 0.5 * mean),
        ("dot", 0.15 * x),
        ("blob", x * (colour(0.8, 0.6, 0.55) if x.shape[1] == 3 else 0.6)),
        ("blob", 1.1 * blur(x, 3)),
        ("blob", mean.lerp(warp(x, around(x, 0.6), 0, 0.02, 0.03, 30), 1.4) - 0.03),
    )[turn % 6]
    return x.lerp(filling, mask(shape, rng))


def turned_bottles():
    known = named.parse("mvtec:bottle")
    sources = known.train(), known.test()
    train, test = (torch.cat([*stills(part, torch.clone)]) for part in sources)
    is_bad = torch.from_numpy(splits.labels(sources[1]))
    parts = train, test[~is_bad].repeat(4, 1, 1, 1), test[is_bad]
    return [warp(x, around(x, 3.14), 0.08, 0.15) for x in parts]


def surface(name):
    """Training, normal and anomalous images."""
    torch.manual_seed(0)
    if name == "turned-bottle":
        return turned_bottles()
    rng, counts = np.random.default_rng(0), (TRAINING, TESTING, TESTING)
    train, good, bad = (TEXTURES[name](torch.empty(n, 1, SIDE, SIDE)) for n in counts)
    bad = torch.cat([damaged(x[None], turn, rng) for turn, x in enumerate(bad)])
    return [(x + 0.006 * torch.randn_like(x)).clamp(0, 1) for x in (train, good, bad)]
