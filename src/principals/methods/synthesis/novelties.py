"""Whole-image novelties: ways to make a good picture look like another kind of thing."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from principals.methods.synthesis.drawing import (
    around,
    blur,
    coordinates,
    field,
    log_uniform,
    normal,
    rotated,
    stroke,
    uniform,
    warp,
)


def _quarters(x: Tensor, least: int) -> Tensor:
    return uniform(x, least, 4).floor() * math.pi / 2


def turn(x: Tensor) -> Tensor:
    return warp(x, uniform(x, 0.7, 2 * math.pi - 0.7), 0.3, 0.15, mirror=True)


def quarter_turn(x: Tensor) -> Tensor:
    return warp(x, _quarters(x, 1), 0.05, 0.05, mirror=True)


def bend(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.3), 0.3, 0.1, bend=0.22)


def blend(x: Tensor) -> Tensor:
    return x.lerp(turn(x).roll(1, 0), (4 * field(x, 3)).sigmoid())


def splice(x: Tensor) -> Tensor:
    """One side of a random line comes from a moved copy."""
    side = rotated(*coordinates(x), around(x, math.pi))[0] - uniform(x, -0.15, 0.2)
    moved = warp(x, _quarters(x, 0) + around(x, 0.4), 0.25, 0.35, bend=0.1, mirror=True)
    return x.lerp(moved, (12 * side).sigmoid())


def shift(x: Tensor) -> Tensor:
    return warp(x, around(x, 0.1), 0.1, 0.6, padding="reflection")


def shrink(x: Tensor) -> Tensor:
    scale = uniform(x, 1.4, 2.2)
    return warp(x, around(x, 0.3), (scale, scale), 0.35, padding="reflection")


def scribble(x: Tensor) -> Tensor:
    """The image's own pixels, laid out again along random curves."""
    busy = blur(x.std(0, correction=0).mean(0)[None, None], 2)
    layout = busy / (busy.max() + 1e-6) * uniform(x, 1.5, 4) - field(x, 4).abs()
    by_brightness = x.flatten(2).take_along_dim(x.mean(1, keepdim=True).flatten(2).argsort(), 2)
    ranks = layout.flatten(2).argsort().argsort()
    return blur(by_brightness.take_along_dim(ranks, 2).view(x.shape), 0.5)


def erase(x: Tensor) -> Tensor:
    hole = stroke(x, uniform(x, 0.4, 0.9), uniform(x, 0.2, 0.4), 0.55)
    return x.lerp(x.amin((2, 3), keepdim=True).expand_as(x), (3 * hole).clamp(0, 1))


def relight(x: Tensor) -> Tensor:
    mean = x.mean((2, 3), keepdim=True)
    light = 0.12 * normal(x) + 0.05 * normal(x, x.shape[1])
    return (turn(x) - mean) * log_uniform(x, 0.5, 2.2) + mean + light


def recolour(x: Tensor) -> Tensor:
    """Mix the colours at random, and shift them. On grey images only the shift remains."""
    grey, channels = x.mean(1, keepdim=True), x.shape[1]
    mixing = normal(x, channels**2).view(len(x), channels, channels)
    colours = (mixing @ (x - grey).flatten(2)).view(x.shape)
    return grey + colours - colours.mean(1, keepdim=True) + 0.06 * normal(x, channels)


def invert(x: Tensor) -> Tensor:
    return 1 - warp(x, around(x, 0.3), 0.1, 0.1, mirror=True)


def defocus(x: Tensor) -> Tensor:
    return blur(x, math.sqrt(x[0, 0].numel()) / 10)


def clouds(x: Tensor) -> Tensor:
    """Noise with a spectrum like a photograph's, from nearly flat to strong."""
    noise = 0.12 * normal(x) + 0.06 * normal(x, x.shape[1])
    for cells, strength in ((2, 0.12), (4, 0.14), (8, 0.11), (16, 0.06)):
        noise = noise + strength * (field(x, cells) + 0.3 * field(x, cells, x.shape[1]))
    return 0.47 + uniform(x, 0.1, 1.3) * noise


def _scrambled(x: Tensor) -> Tensor:
    return warp(x, _quarters(x, 0) + around(x, 0.3), 0.15, 0.15, mirror=True, padding="reflection")


def expose(x: Tensor) -> Tensor:
    """With the brightness and contrast of any photograph, other colours, and at times inverted."""
    x = _scrambled(x)
    grey = x.mean(1, keepdim=True)
    deviation, mean = torch.std_mean(grey, (2, 3), keepdim=True)
    gain = log_uniform(x, 0.13, 0.33) / (deviation + 0.02) * (uniform(x) - 0.25).sign()
    return (grey - mean) * gain + 0.47 + 0.11 * normal(x) + recolour(x) - grey


def harden(x: Tensor) -> Tensor:
    mean = x.mean((2, 3), keepdim=True)
    return (_scrambled(x) - mean) * uniform(x, 1.3, 2) + mean


NOVELTIES: tuple[Callable[[Tensor], Tensor], ...] = (
    *(turn, bend, splice, scribble, recolour) * 2,
    *(quarter_turn, blend, shift, shrink, erase, relight, invert, defocus, clouds),
)
EXPOSURES = (expose, expose, harden)  # more of them, for photographs
