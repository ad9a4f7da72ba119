"""What a worker does. Everything travels in the job and the answer, so no disk need be shared."""

import platform
import time
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import load, save

from principals.bench.cells import Cell, ClassifierCell, DetectorCell, HubCell, Measure, Result
from principals.bench.classifiers import ClassifierRun, HubRun
from principals.bench.detectors import DetectorRun
from principals.bench.runs import Run
from principals.errors import PrincipalsError
from principals.support.runtime import pick_device
from principals.version import VERSION

RUNS: dict[type[Cell], type[Run[Any]]] = {
    DetectorCell: DetectorRun,
    ClassifierCell: ClassifierRun,
    HubCell: HubRun,
}


@dataclass(frozen=True)
class Assignment:
    """Train a cell, unless its weights are given, and take some measures."""

    cell: Cell
    context: dict[str, Any]
    measures: dict[str, Measure]  # by the key of its result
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
    return {**RUNS[type(cell)].context(cell), "principals": VERSION}


def work(job: Assignment) -> Answer:
    """Run one job."""
    cell, device, threads = job.cell, pick_device(job.device), torch.get_num_threads()
    same_attacks = all(key == cell.result_key(measure) for key, measure in job.measures.items())
    if context(cell) != job.context or not same_attacks:
        raise PrincipalsError(f"a worker has other data or another release for {cell.data}")
    torch.set_num_threads(job.threads)  # rounding depends on it, and results must not
    try:
        start = time.perf_counter()
        run = RUNS[type(cell)](cell, device, load(job.weights) if job.weights else None)
        tensors = {k: v.cpu().contiguous() for k, v in run.module.state_dict().items()}
        seconds = time.perf_counter() - start
        substitute = None
        if job.substitute and isinstance(cell, DetectorCell):
            substitute = DetectorRun(cell.substitute, device, load(job.substitute)).module
        results = {key: run.measure(measure, substitute) for key, measure in job.measures.items()}
    finally:
        torch.set_num_threads(threads)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    training = {"seconds": round(seconds, 1), "hardware": hardware, "torch": str(torch.__version__)}
    return Answer(cell, results, None if job.weights else save(tensors), training)
