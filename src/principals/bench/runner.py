"""Works out what is left to do, and does it here or on a Dask cluster."""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from principals.bench import cost, output
from principals.bench.cells import Cell, Measure
from principals.bench.experiments import EXPERIMENTS, Scope
from principals.bench.store import Store
from principals.bench.work import Answer, Job, context, work
from principals.errors import PrincipalsError, one_of, require
from principals.methods.autoencoder import PRESETS
from principals.support.progress import track
from principals.support.storage import PathLike

Executor = Callable[[Iterable[Job]], Iterator[Answer]]

_ONE_AT_A_TIME = threading.Lock()


class Plan:
    """Some experiments within a scope, and the folder that holds their cells and output."""

    def __init__(self, names: Sequence[str], scope: Scope, out: PathLike) -> None:
        one_of("preset", scope.preset, PRESETS)
        for name in names:
            one_of("experiment", name, EXPERIMENTS)
        self.scope, self.out = scope, Path(out)
        self.store = Store(self.out / "cells")
        self.entries = {
            name: [*map(scope.affordable, EXPERIMENTS[name].entries(scope))] for name in names
        }
        self.wanted = defaultdict[Cell, dict[Measure, None]](dict)
        for entry in itertools.chain(*self.entries.values()):
            self.wanted[entry.cell][entry.measure] = None

    def remaining(self) -> dict[Cell, tuple[Measure, ...]]:
        """The measures still to take of each cell. Substitutes come first, with none."""
        left = {}
        for cell, measures in self.wanted.items():
            done = self.store.results(cell)
            if missing := tuple(measure for measure in measures if str(measure) not in done):
                # Without its weights a cell is trained anew, and old results would not be its own.
                left[cell] = missing if self.store.has_weights(cell) else tuple(measures)
        needed = (cell.substitute for cell, measures in left.items() if _transfers(measures))
        return {cell: () for cell in needed if not self.store.has_weights(cell)} | left

    def estimate(self) -> str:
        """How much is left, in words."""
        left = self.remaining()
        fresh = {cell for cell in left if not self.store.has_weights(cell)}
        seconds = sum(
            cost.seconds(cell, measures, cell in fresh) for cell, measures in left.items()
        )
        return (
            f"{len(self.wanted | left)} cells, {len(left)} to run, {len(fresh)} to train: "
            f"roughly {seconds / 60:.0f} minutes on one processor core"
        )

    def run(
        self,
        device: str = "auto",
        workers: int = 0,
        scheduler: str | None = None,
        threads: int = 1,
    ) -> None:
        """Finish every cell, saving each as it ends. `threads` is for each cell."""
        left = self.remaining()
        substitutes = {cell.substitute for cell, measures in left.items() if _transfers(measures)}
        if not left:
            return
        with _executor(workers, scheduler) as execute:
            for cells in (
                [cell for cell in left if cell in substitutes],
                [cell for cell in left if cell not in substitutes],
            ):
                jobs = (self._job(cell, left[cell], device, threads) for cell in cells)
                for answer in track(execute(jobs), "cells", len(cells)):
                    self.store.add(answer)

    def write(self) -> list[Path]:
        """Write each experiment's Markdown, CSV and figure, from whatever cells have finished."""
        self.out.mkdir(parents=True, exist_ok=True)
        return [
            output.write(name, entries, self.scope, self.store, self.out)
            for name, entries in self.entries.items()
        ]

    def _job(self, cell: Cell, measures: tuple[Measure, ...], device: str, threads: int) -> Job:
        substitute = self.store.weights(cell.substitute) if _transfers(measures) else None
        weights = self.store.weights(cell)
        return Job(cell, context(cell), measures, weights, substitute, device, threads)


def _transfers(measures: Iterable[Measure]) -> bool:
    return any(measure.name == "transfer" for measure in measures)


@contextmanager
def _executor(workers: int, scheduler: str | None) -> Iterator[Executor]:
    if not workers and not scheduler:
        yield lambda jobs: map(work, jobs)
        return
    dask = require("distributed", "cluster")
    try:
        if scheduler:
            client = dask.Client(scheduler, timeout=20)
        else:
            local = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
            client = dask.Client(n_workers=workers, threads_per_worker=1, **local)
            for address, gpu in zip(client.nthreads(), itertools.cycle(_gpus())):
                client.run(_see_only, gpu, workers=[address])
    except (OSError, ValueError) as error:
        raise PrincipalsError(f"cannot reach a Dask scheduler: {error}") from None

    def execute(jobs: Iterable[Job]) -> Iterator[Answer]:
        waiting, running = iter(jobs), dask.as_completed()
        while True:
            # Jobs carry weights, so only a few more are sent than there are workers.
            room = 2 * max(1, len(client.nthreads())) - running.count()
            for job in itertools.islice(waiting, max(0, room)):
                running.add(client.submit(_work_alone, job, pure=False))
            if running.is_empty():
                return
            yield next(running).result()

    with client:
        yield execute


def _gpus() -> list[str]:
    """This process's GPUs, by the names that CUDA_VISIBLE_DEVICES knows."""
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [*map(str, range(count))]


def _see_only(gpu: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu


def _work_alone(job: Job) -> Answer:
    """One job at a time, since seeds are shared within a process."""
    with _ONE_AT_A_TIME:
        return work(job)
