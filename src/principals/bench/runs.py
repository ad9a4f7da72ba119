"""The contract between the grid and each kind of model in it."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from principals.bench.cells import Cell, Measure, Result

Weights = dict[str, Tensor]


class Run[C: Cell](ABC):
    """One cell's model, ready to measure. Without `weights`, making it trains the model."""

    module: torch.nn.Module

    @abstractmethod
    def __init__(self, cell: C, device: torch.device, weights: Weights | None = None) -> None: ...

    @staticmethod
    @abstractmethod
    def context(cell: C) -> dict[str, Any]:
        """What else decides a cell's weights: its recipe, its code and its training images."""

    @abstractmethod
    def measure(self, measure: Measure, substitute: torch.nn.Module | None) -> Result:
        """Take one measure."""
