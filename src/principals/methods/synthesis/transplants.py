"""More defects from a few real ones, whose places are known."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from principals.methods.synthesis.drawing import around, blur, sharpen, uniform, warp


def nudged(defects: Tensor, turn: float, shift: float, mirror: bool) -> Tensor:
    """Whole defective pictures, each with its mask as the last channel, moved and relit."""
    moved = warp(
        defects, around(defects, turn), shift / 2, shift, mirror=mirror, padding="reflection"
    )
    moved[:, :-1] = sharpen(moved[:, :-1], 0.5) * (1 + around(defects, 0.1))
    return torch.where(uniform(defects) < 0.2, defects, moved.clamp(0, 1))


def transplanted(defects: Tensor, good: Tensor) -> Tensor:
    """Good pictures, each with how a defect differs from its surroundings added somewhere."""
    pictures, masks = defects[:, :-1], (defects[:, -1:] > 0.2).float()
    soft = blur(F.max_pool2d(masks, 3, 1, 1), 1)
    sound = 1 - soft + 1e-4
    surroundings = blur(pictures * sound, 4) / blur(sound, 4)
    change = torch.cat([soft * (pictures - surroundings), defects[:, -1:]], 1)
    is_square = good.shape[2] == good.shape[3]
    angle = around(good, 0.15) + (uniform(good) < 0.5 * is_square) * around(good, math.pi)
    change = warp(change, angle, 0.15, 0.5, mirror=True, padding="zeros")
    spoiled = good + sharpen(change[:, :-1], 0.8) * uniform(good, 0.7, 1.3)
    return torch.cat([spoiled.clamp(0, 1), change[:, -1:]], 1)
