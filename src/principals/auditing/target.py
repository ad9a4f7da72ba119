"""What is audited: one of our models, or anyone's detector."""

import importlib
import json
import math
import re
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

from principals.attacks import AttackConfig
from principals.attacks.objectives import ScoreFn
from principals.auditing.worst_case import WorstCase, parts_of
from principals.data.input_spec import InputSpec
from principals.data.reader import BATCH_IMAGES, Batch, batches
from principals.data.sources import Failure, Source
from principals.errors import PrincipalsError, require
from principals.model import Model, load
from principals.nn.scorer import Scorer
from principals.support.runtime import Device, device_of, frozen, pick_device, seeded
from principals.support.storage import blaming

_BATCH_ACTIVATIONS = 1 << 22  # values in a model's widest layer, for a whole batch
# How PyTorch refuses a tensor that asks for a gradient: in NumPy, `out=`, inference mode or a copy.
_REFUSES_GRADIENTS = re.compile(
    "requires grad|Inference tensors cannot be saved|support the deepcopy protocol"
)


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
        self.input_spec, self.eps, self.threshold = InputSpec(), None, None
        if "reading" in meta:  # one of our own exports
            with blaming(path):
                self.input_spec = InputSpec.from_json(json.loads(meta["reading"]))
                self.eps, self.threshold = float(meta["eps"]), float(meta["threshold"])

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
    threshold: float | None = None

    @classmethod
    def of(cls, detector: Model | Callable[[Tensor], Any], device: Device = "auto") -> Target:
        """A module stays on its own device; `device` is where a plain callable gets its input."""
        if isinstance(detector, Model):
            scorer, own = detector.scorer, (detector.eps, detector.threshold)
            return cls(scorer, detector, detector.input_spec, device_of(scorer), *own)
        if not callable(detector):
            raise PrincipalsError(f"cannot audit a {type(detector).__name__}: it is not callable")
        where = device_of(detector) if device == "auto" else pick_device(device)
        if isinstance(detector, OnnxScorer):
            scorer_of_graph, spec = _Foreign(detector), detector.input_spec
            return cls(scorer_of_graph, None, spec, where, detector.eps, detector.threshold)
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
        if self.model:
            return self.model.scorer_for(batch)
        scorer = self.scorer
        return scorer.warmup() if batch.warmup and isinstance(scorer, Scorer) else scorer

    def worst_case(self, batch: Batch, config: AttackConfig) -> WorstCase:
        """A batch, ready to be attacked."""
        flag_eps = config.eps if self.eps is None else self.eps
        return WorstCase(self.scorer_for(batch), batch.pixels, batch.labels(), config, flag_eps)

    @property
    def gave_no_gradient(self) -> bool:
        """Whether someone else's detector has been asked for a gradient, and had none."""
        return isinstance(self.scorer, _Foreign) and self.scorer.gave_no_gradient

    def batches(self, sources: Sequence[Source]) -> Iterator[Batch | Failure]:
        """Pictures at their own size, where the budget is measured."""
        scale = 0.5 if self.device.type == "cpu" else 16
        footprint = self.model.spec.footprint if self.model else 1
        most = min(BATCH_IMAGES, math.ceil(_BATCH_ACTIVATIONS / footprint))
        frames, stored_grey = len(self.input_spec.lags), False
        scorers = (self.scorer, *parts_of(self.scorer).values())
        sees_grey = all(isinstance(s, Scorer) and s.frontend.channels == 1 for s in scorers)

        def convert(x: Tensor) -> Tensor:
            nonlocal stored_grey
            stored_grey = x.shape[1] == 1
            x = x.to(self.device).contiguous()
            return x.expand(-1, 3, -1, -1) if frames > 1 else x  # a window may mix grey and colour

        def narrowed(batch: Batch | Failure) -> Batch | Failure:
            if isinstance(batch, Failure):
                return batch
            x = batch.pixels.unflatten(1, (frames, -1))  # (B, frames, C, H, W)
            # To a grey model, grey stored as RGB offers an attacker no more, at thrice the cost.
            if (sees_grey or stored_grey) and bool((x == x[:, :, :1]).all()):
                x = x[:, :, :1]
            return batch._replace(pixels=x.flatten(1, 2).contiguous())

        return map(narrowed, batches(sources, self.input_spec, convert, scale, most))


def _refuses_gradients(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, says only that the input asked for a gradient."""
    while error is not None and not _REFUSES_GRADIENTS.search(str(error)):
        error = error.__cause__ or error.__context__
    return error is not None


class _Foreign:
    """Holds someone else's scorer to the contract: one finite number for each image."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function, self.gave_no_gradient = function, False

    def __call__(self, x: Tensor) -> Tensor:
        scores = self._checked(x, self._call(x))
        if x.requires_grad and torch.is_grad_enabled() and not scores.requires_grad:
            self.gave_no_gradient = True
        return scores

    def _call(self, x: Tensor) -> Any:
        try:
            return self.function(x.clone())
        except Exception as error:
            if not (x.requires_grad and _refuses_gradients(error)):
                raise PrincipalsError(
                    f"the detector failed on a batch of shape {tuple(x.shape)}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        return self._call(x.detach())

    @staticmethod
    def _checked(x: Tensor, found: Any) -> Tensor:
        try:
            scores = torch.as_tensor(found).to(x.device, torch.float32).reshape(len(x))
        except RuntimeError, TypeError, ValueError:
            got = tuple(found.shape) if hasattr(found, "shape") else type(found).__name__
            raise PrincipalsError(
                f"a detector must return one score for each of its {len(x)} images, not {got}"
            ) from None
        if not scores.isfinite().all():
            raise PrincipalsError("the detector returned NaN or infinite scores")
        return scores
