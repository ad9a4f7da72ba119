"""What is audited: one of our models, or anyone's detector."""

import importlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from principals.attacks.objectives import ScoreFn
from principals.data.input_spec import InputSpec
from principals.data.reader import Batch, batches
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError, require
from principals.model import Model, load
from principals.nn.scorer import Scorer
from principals.support.runtime import Device, device_of, frozen, pick_device, seeded
from principals.support.storage import blaming


def open_detector(name: str, device: Device = "auto") -> Any:
    """A model file, an ONNX file, or what calling `module:factory` returns."""
    module, _, factory = name.rpartition(":")
    if name.lower().endswith(".onnx"):
        return OnnxScorer(Path(name))
    if Path(name).exists() or not (module.replace(".", "_") + factory).isidentifier() or not module:
        return load(name, device)
    sys.path.append(str(Path.cwd()))
    try:
        make = getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError) as error:
        raise PrincipalsError(f"cannot load {name}: {error}") from None
    made = make()
    return made.to(pick_device(device)) if isinstance(made, Module) else made


class OnnxScorer:
    """An ONNX graph from (B, C, H, W) floats to a score. It has no gradients."""

    def __init__(self, path: Path) -> None:
        runtime = require("onnxruntime", "onnx")
        try:
            self.session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise PrincipalsError(f"{path} is not a usable ONNX file: {error}") from None
        self.input = self.session.get_inputs()[0]
        outputs = [output.name for output in self.session.get_outputs()]
        self.output = next((name for name in outputs if "score" in name), outputs[0])
        meta = self.session.get_modelmeta().custom_metadata_map
        self.input_spec, self.eps = InputSpec(), None
        if "reading" in meta:  # one of our own exports
            with blaming(path):
                self.input_spec = InputSpec.from_json(json.loads(meta["reading"]))
                self.eps = float(meta["eps"])

    def __call__(self, x: Tensor) -> Any:
        if self.input.shape[1] == 3 * x.shape[1]:
            x = x.repeat_interleave(3, 1)
        parts = x.split(1) if self.input.shape[0] == 1 else [x]
        feeds = ({self.input.name: part.detach().cpu().contiguous().numpy()} for part in parts)
        return np.concatenate([np.ravel(self.session.run([self.output], f)[0]) for f in feeds])


@dataclass
class Target:
    """A detector, and how to feed it."""

    scorer: ScoreFn
    model: Model | None
    input_spec: InputSpec
    device: torch.device
    eps: float | None

    @classmethod
    def of(cls, detector: Model | Callable[[Tensor], Any], device: Device = "auto") -> "Target":
        """A module stays on its own device; `device` is where a plain callable gets its input."""
        if isinstance(detector, Model):
            scorer = detector.scorer
            return cls(scorer, detector, detector.input_spec, device_of(scorer), detector.eps)
        if not callable(detector):
            raise PrincipalsError(f"cannot audit a {type(detector).__name__}: it is not callable")
        where = device_of(detector) if device == "auto" else pick_device(device)
        if isinstance(detector, OnnxScorer):
            return cls(_Foreign(detector), None, detector.input_spec, where, detector.eps)
        if isinstance(detector, Scorer):
            return cls(detector, None, detector.input_spec, where, None)
        return cls(_Foreign(detector), None, InputSpec(), where, None)

    @contextmanager
    def in_use(self, seed: int) -> Iterator[None]:
        """Seed the attacks, and hold a module in evaluation mode until they are done."""
        with seeded(seed, self.device), frozen(getattr(self.scorer, "function", self.scorer)):
            yield

    def scorer_for(self, batch: Batch) -> ScoreFn:
        """The function that scores this batch."""
        return self.model.scorer_for(batch) if self.model else self.scorer

    def batches(self, sources: Sequence[Source]) -> Iterator[Batch | Failure]:
        """Pictures at their own size, where the budget is measured."""
        scale = 0.5 if self.device.type == "cpu" else 16
        return batches(sources, self.input_spec, self._convert, scale)

    def _convert(self, x: Tensor) -> Tensor:
        # To a grey model, grey stored as RGB offers an attacker nothing more, at thrice the cost.
        if self.model and self.model.spec.channels == 1 and bool((x == x[:, :1]).all()):
            x = x[:, :1]
        return x.to(self.device).contiguous()


class _Foreign:
    """Holds someone else's scorer to the contract: one finite number for each image."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function, self.differentiable = function, True

    def __call__(self, x: Tensor) -> Tensor:
        try:
            found = self.function(x.clone() if self.differentiable else x.detach().clone())
        except Exception as error:
            if self.differentiable and x.requires_grad:  # NumPy code, say, cannot take such input
                self.differentiable = False
                return self(x)
            raise PrincipalsError(
                f"the detector failed on a batch of shape {tuple(x.shape)}: {error}"
            ) from error
        try:
            scores = torch.as_tensor(found).to(x.device, torch.float32).reshape(len(x))
        except (RuntimeError, TypeError, ValueError):
            got = tuple(found.shape) if hasattr(found, "shape") else type(found).__name__
            raise PrincipalsError(
                f"a detector must return one score for each of its {len(x)} images, not {got}"
            ) from None
        if not scores.isfinite().all():
            raise PrincipalsError("the detector returned NaN or infinite scores")
        return scores
