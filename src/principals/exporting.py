"""A model as an ONNX graph, checked against the library before it is kept."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from principals.errors import PrincipalsError, require
from principals.model import Model, load
from principals.nn.frontend import resize
from principals.nn.scorer import BoundedScorer, Scorer
from principals.support import storage
from principals.support.runtime import only_float32

# As a share of the score's own scale. Runtimes sum in different orders, and the guard's steep lines
# magnify that several hundred times. A wrong operator is off by far more.
TOLERANCE = 1e-3
_NOISE_SHARES = (0.0, 0.03, 0.1, 0.3)  # from a usual picture to one that is flagged


class _Graph(nn.Module):
    """Everything that a deployment needs, from the scorer's own methods."""

    def __init__(self, scorer: Scorer, eps: float) -> None:
        super().__init__()
        self.scorer, self.eps = scorer, eps

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        # Repeats grey to RGB and leaves RGB alone, with no branch for the exporter to fix.
        planes = 3 * self.scorer.frontend.frames
        x = images.index_select(1, torch.arange(planes) * images.shape[1] // planes)
        if isinstance(self.scorer, BoundedScorer):
            stored: Any = tuple(torch.scalar_tensor(side) for side in x.shape[2:])
            score, heat, *bounds = self.scorer.assess(x, self.eps, stored)
        else:
            score, heat, *bounds = self.scorer.explain(x)
        return score, resize(heat, (x.shape[2], x.shape[3]))[:, 0], *bounds


def export(model: Model | storage.PathLike, path: storage.PathLike) -> float:
    """Write `model` as ONNX, and return its largest difference from the library in onnxruntime.

    The difference is a share of the score's scale, which is the span of the model's heat maps.
    The input `images` is (B, C, H, W) floats in [0, 1], at any batch and image size. The outputs
    are `score`, `heatmap` and, for certified models, `lower` and `upper` at the model's eps.
    """
    storage.check_output(path, "ONNX export")
    model = model if isinstance(model, Model) else load(model, "cpu")
    if model.scorer.optimises:
        raise PrincipalsError(
            f"{model.spec.title} optimises at test time, so it cannot be exported"
        )
    require("onnxscript", "onnx")
    runtime = require("onnxruntime", "onnx")
    graph = _Graph(copy.deepcopy(model.scorer).cpu(), model.eps).eval()
    names = ["score", "heatmap", "lower", "upper"][
        : 4 if isinstance(graph.scorer, BoundedScorer) else 2
    ]
    proto = _trace(graph, names)
    described = {**model.describe(), "threshold": model.threshold}
    for key, value in described.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    with storage.atomic(path) as scratch:
        Path(scratch).write_bytes(proto.SerializeToString())
        session = runtime.InferenceSession(scratch, providers=["CPUExecutionProvider"])
        return max(
            _difference(graph, session, names, x, model.threshold) for x in _test_inputs(model)
        )


def _trace(graph: _Graph, names: list[str]) -> Any:
    frontend, any_size = graph.scorer.frontend, torch.export.Dim.DYNAMIC
    example = torch.zeros(2, 3 * frontend.frames, frontend.size[0] + 9, frontend.size[1] + 14)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=["images"],
            output_names=names,
            dynamic_shapes=(dict.fromkeys(range(4), any_size),),
            opset_version=18,
            optimize=False,  # its rewrites drop constants as small as the rounding margins
            verbose=False,
        )
    assert program is not None
    require("onnxscript.optimizer", "onnx").fold_constants(program.model)
    require("onnxscript.optimizer", "onnx").remove_unused_nodes(program.model)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with paths of the exporting machine
        if node.op_type == "Resize":  # as PyTorch does, give no weight to pixels past the edge
            for attribute in list(node.attribute):
                if attribute.name == "exclude_outside":
                    node.attribute.remove(attribute)
            node.attribute.add(name="exclude_outside", i=1, type="INT")
    return proto


def _test_inputs(model: Model) -> list[Tensor]:
    """Fine texture, larger than the working size and smaller, on what the model finds usual."""
    frontend, generator = model.scorer.frontend, torch.Generator().manual_seed(0)
    (height, width), planes = frontend.size, frontend.frames
    shapes = (3, 3 * planes, 2 * height + 7, 3 * width + 1), (1, planes, height - 3, width - 1)
    inputs = [torch.rand(shape, generator=generator) for shape in shapes]
    if (typical := model.scorer.typical()) is not None:  # or a guard would hide the network
        usual = typical.cpu().repeat(1, 3 * planes // frontend.channels, 1, 1)
        usual = resize(usual, shapes[0][2:]).clamp(0, 1)
        inputs.append(torch.cat([usual.lerp(inputs[0][:1], share) for share in _NOISE_SHARES]))
    return inputs


@torch.no_grad()
def _difference(
    graph: _Graph, session: Any, names: list[str], x: Tensor, threshold: float
) -> float:
    """The largest gap on one batch. Raises if it is too large, or if any verdict differs."""
    with only_float32():
        ours = dict(zip(names, graph(x), strict=True))
    outputs = session.run(names, {"images": x.contiguous().numpy()})
    theirs = dict(zip(names, map(torch.from_numpy, outputs), strict=True))
    largest = 0.0
    for name in names:
        # (B, values); rounding is relative, so the scale grows far from the threshold.
        wanted, found = (side[name].reshape(len(x), -1).double() for side in (ours, theirs))
        parts = graph.scorer.parts() if name == "score" else {}
        scale = _spans(list(parts.values()) or [graph.scorer], x, threshold)
        scale = scale.maximum((wanted - threshold).abs().amax(1))
        gap = float(((wanted - found).abs().amax(1) / scale).max())
        if not gap <= TOLERANCE:
            raise _refusal(f"{name} differs from the library's by {gap:.2g} of the score's scale")
        if name != "heatmap" and not torch.equal(wanted > threshold, found > threshold):
            raise _refusal(f"{name} differs from the library's enough to change a verdict")
        largest = max(largest, gap)
    score = theirs["score"]
    if ((score < theirs.get("lower", score)) | (score > theirs.get("upper", score))).any():
        raise _refusal("score lies outside its own bounds")
    return largest


def _spans(scorers: list[Scorer], x: Tensor, threshold: float) -> Tensor:
    """For each image, the span of the heat scale of whichever scorer gives the largest score."""
    ends = torch.tensor([scorer.heat_range(threshold) for scorer in scorers], dtype=torch.float64)
    spans = (ends[:, 1] - ends[:, 0]).abs().clamp(min=1e-12)
    if len(scorers) == 1:
        return spans.expand(len(x))
    return spans[torch.stack([scorer(x) for scorer in scorers]).argmax(0)]


def _refusal(fault: str) -> PrincipalsError:
    return PrincipalsError(f"the export's {fault}; nothing was written")
