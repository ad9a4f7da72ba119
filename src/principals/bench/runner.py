"""Works out what is left to do, and does it here or on a Dask cluster."""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from principals.bench import cost, output
from principals.bench.cells import Cell, DetectorCell, Measure
from principals.bench.experiments import EXPERIMENTS, ROW_NAMES, Scope
from principals.bench.store import Store
from principals.bench.work import Answer, Assignment, context, work
from principals.errors import PrincipalsError, one_of, require
from principals.methods.autoencoder import PRESETS
from principals.support.progress import log, track
from principals.support.storage import PathLike

Executor = Callable[[Iterable[Assignment]], Iterator[Answer]]

_ONE_AT_A_TIME = threading.Lock()
# Dask's default makes glibc hand back every large block, which undoes `reuse_freed_memory`.
_KEEP_FREED_MEMORY = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


class Plan:
    """Some experiments within a scope, and the folder that holds their cells and output."""

    def __init__(self, names: Sequence[str], scope: Scope, out: PathLike) -> None:
        one_of("preset", scope.preset, PRESETS)
        for name in names:
            one_of("experiment", name, EXPERIMENTS)
        for defence in scope.defences:
            one_of("defence", defence, ROW_NAMES)
        self.scope, self.out = scope, Path(out)
        self.store = Store(self.out / "cells")
        self.entries = {
            name: [*map(scope.affordable, EXPERIMENTS[name].entries(scope))] for name in names
        }
        self._drop_empty()
        self.wanted = defaultdict[Cell, dict[Measure, None]](dict)
        for entry in itertools.chain(*self.entries.values()):
            self.wanted[entry.cell][entry.measure] = None

    def _drop_empty(self) -> None:
        """Write no table for an experiment that has none of the defences asked for."""
        empty = [n for n, rows in self.entries.items() if not rows and EXPERIMENTS[n].has_cells]
        reason = f"no row of {' or '.join(empty)} is for {' or '.join(self.scope.defences)}"
        if empty and len(empty) == len(self.entries):
            raise PrincipalsError(reason)
        if empty:
            log.warning("%s", reason)
        for name in empty:
            del self.entries[name]

    def _check_outputs(self) -> None:
        for name in self.entries if self.out.is_dir() else ():
            output.check(name, self.out)

    def remaining(self) -> dict[Cell, tuple[Measure, ...]]:
        """The measures still to take of each cell. Substitutes come first, with none."""
        left = {}
        for cell, measures in self.wanted.items():
            done = self.store.results(cell)
            if missing := tuple(
                measure for measure in measures if cell.result_key(measure) not in done
            ):
                # Without its weights a cell is trained anew, and old results would not be its own.
                left[cell] = missing if self.store.has_weights(cell) else tuple(measures)
        needed = _substitutes(left)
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
        self._check_outputs()
        left = self.remaining()
        substitutes = _substitutes(left)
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
        self._check_outputs()
        self.out.mkdir(parents=True, exist_ok=True)
        return [
            output.write(name, entries, self.scope, self.store, self.out)
            for name, entries in self.entries.items()
        ]

    def _job(
        self, cell: Cell, measures: tuple[Measure, ...], device: str, threads: int
    ) -> Assignment:
        substitute = next(map(self.store.weights, _substitutes({cell: measures})), None)
        weights, keyed = self.store.weights(cell), {cell.result_key(m): m for m in measures}
        return Assignment(cell, context(cell), keyed, weights, substitute, device, threads)


def _substitutes(measures: Mapping[Cell, Iterable[Measure]]) -> list[Cell]:
    """The models that the transfer attacks among these measures need."""
    return [
        cell.substitute
        for cell, wanted in measures.items()
        if isinstance(cell, DetectorCell) and any(m.name == "transfer" for m in wanted)
    ]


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
            with require("dask", "cluster").config.set(_KEEP_FREED_MEMORY):
                client = dask.Client(n_workers=workers, threads_per_worker=1, **local)
            for address, gpu in zip(client.nthreads(), itertools.cycle(_gpus())):
                client.run(_see_only, gpu, workers=[address])
    except (OSError, ValueError) as error:
        raise PrincipalsError(f"cannot reach a Dask scheduler: {error}") from None

    def execute(jobs: Iterable[Assignment]) -> Iterator[Answer]:
        waiting, running = iter(jobs), dask.as_completed()
        while True:
            # Assignments carry weights, so only a few more are sent than there are workers.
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


def _work_alone(job: Assignment) -> Answer:
    """One job at a time, since seeds are shared within a process."""
    with _ONE_AT_A_TIME:
        return work(job)
