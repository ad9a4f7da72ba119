"""Finished cells on disk: a JSON record, and beside it the weights."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from principals.bench.cells import Cell, Result
from principals.bench.work import Answer, context
from principals.errors import PrincipalsError
from principals.support import storage

FORMAT = 1


class Store:
    """A folder of cells. Only the client writes to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, cell: Cell, suffix: str) -> Path:
        return self.folder / f"{cell.key(context(cell))}{suffix}"

    def record(self, cell: Cell) -> dict[str, Any]:
        """All that is known of a cell; empty if it has not run."""
        if not (path := self._path(cell, ".json")).exists():
            return {}
        with storage.blaming(path):
            record: dict[str, Any] = json.loads(path.read_bytes())
            newer = record["format"] > FORMAT
        if newer:
            raise PrincipalsError(f"{path} was written by a newer release; upgrade principals")
        return record

    def results(self, cell: Cell) -> dict[str, Result]:
        """By `Cell.result_key`."""
        return dict(self.record(cell).get("results", {}))

    def has_weights(self, cell: Cell) -> bool:
        """Whether further measures can be taken without training again."""
        return self._path(cell, ".safetensors").exists() and self._path(cell, ".json").exists()

    def weights(self, cell: Cell) -> bytes | None:
        """As safetensors."""
        if not self.has_weights(cell):
            return None
        weights = (path := self._path(cell, ".safetensors")).read_bytes()
        found = zlib.crc32(weights)
        if self.record(cell).get("weights_crc32", found) != found:
            raise PrincipalsError(f"{path} is damaged; delete it, and the cell is trained again")
        return weights

    def add(self, answer: Answer) -> None:
        """Write the weights, then the record, each atomically."""
        cell, record = answer.cell, self.record(answer.cell)
        self.folder.mkdir(parents=True, exist_ok=True)
        if answer.weights is not None:
            with storage.atomic(self._path(cell, ".safetensors")) as scratch:
                scratch.write_bytes(answer.weights)
            record = {"format": FORMAT, "cell": asdict(cell), **context(cell), **answer.training}
            record["weights_crc32"] = zlib.crc32(answer.weights)
        record["results"] = record.get("results", {}) | answer.results
        storage.write_text(self._path(cell, ".json"), json.dumps(record) + "\n")
