"""The queue in front of the model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fastapi import HTTPException, Request

from principals.data.sources import Failure
from principals.model import Model
from principals.serving.metrics import Metrics
from principals.serving.uploads import Upload, read_upload
from principals.verdicts import Verdict

MOST_PENDING = 64  # each may hold an upload, so this bounds the memory


class Judge:
    """Judges uploads one at a time, in a thread of its own.

    PyTorch already uses every core for one picture, and a picture that is judged alone gets the
    same score whoever else is being served.
    """

    def __init__(self, model: Model, metrics: Metrics, min_area: int, limit: int) -> None:
        self.model, self.metrics, self.min_area, self.limit = model, metrics, min_area, limit
        self._thread = ThreadPoolExecutor(1, "principals-model")
        self._pending = 0
        metrics.pending.set_function(lambda: self._pending)

    async def verdict(self, request: Request, overlay: bool = False) -> Verdict:
        """The verdict on a request's picture. Raises a 4xx if it gets none."""
        if self._pending >= MOST_PENDING:
            raise HTTPException(503, "too many pictures are waiting", {"Retry-After": "1"})
        self._pending += 1
        try:
            upload = await read_upload(request, self.limit)
            with self.metrics.seconds.time():
                found = await asyncio.wrap_future(self._thread.submit(self._run, upload, overlay))
        finally:
            self._pending -= 1
        if isinstance(found, Failure):
            raise HTTPException(422, found.error)
        self.metrics.count(found.score, found.anomalous)
        return found

    def _run(self, upload: Upload, overlay: bool) -> Verdict | Failure:
        (found,) = self.model.verdicts(upload.content, overlay=overlay, min_area=self.min_area)
        return replace(found, path=upload.name)
