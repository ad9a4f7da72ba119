"""What a worker does. Everything travels in the job and the answer, so no disk need be shared."""

import platform
import time
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load, save

from principals.bench import classifiers, detectors
from principals.bench.cells import Cell, Measure, Result
from principals.errors import PrincipalsError
from principals.support.runtime import pick_device
from principals.version import VERSION


@dataclass(frozen=True)
class Job:
    """Train a cell, unless its weights are given, and take some measures."""

    cell: Cell
    context: dict[str, Any]
    measures: tuple[Measure, ...]
    weights: bytes | None
    substitute: bytes | None
    device: str
    threads: int


@dataclass(frozen=True)
class Answer:
    """`weights` is None if the job brought them."""

    cell: Cell
    results: dict[str, Result]
    weights: bytes | None
    training: dict[str, Any]


def context(cell: Cell) -> dict[str, Any]:
    """All that decides a cell's result, besides the cell."""
    is_detector = cell.course is None and "/" not in cell.method
    found = (detectors if is_detector else classifiers).context(cell)
    return {**found, "principals": VERSION}


def work(job: Job) -> Answer:
    """Run one job."""
    cell, device, threads = job.cell, pick_device(job.device), torch.get_num_threads()
    if context(cell) != job.context:
        raise PrincipalsError(f"a worker has other data or another release for {cell.data}")
    kind: Any = classifiers.Pretrained if "/" in cell.method else detectors.Bench
    kind = classifiers.Bench if cell.course else kind
    torch.set_num_threads(job.threads)  # rounding depends on it, and results must not
    try:
        start = time.perf_counter()
        bench = kind(cell, device, job.weights and load(job.weights))
        tensors = {k: v.cpu().contiguous() for k, v in bench.module.state_dict().items()}
        seconds = time.perf_counter() - start
        substitute = job.substitute and kind(cell.substitute, device, load(job.substitute)).module
        results = {str(measure): bench.measure(measure, substitute) for measure in job.measures}
    finally:
        torch.set_num_threads(threads)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    training = {"seconds": round(seconds, 1), "hardware": hardware, "torch": str(torch.__version__)}
    return Answer(cell, results, None if job.weights else save(tensors), training)
