"""The pictures that got the wrong verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from principals.data.reader import Item
from principals.verdicts import Verdict


@dataclass(frozen=True)
class Mistake:
    """A still with the wrong verdict, or a run of such frames with the one that scores highest."""

    item: Item
    verdict: Verdict
    frames: tuple[int, int] | None = None  # the first and the last

    def __str__(self) -> str:
        if self.frames is None:
            return self.verdict.path
        first, last = self.frames
        frames = f"frame {first}" if first == last else f"frames {first} to {last}"
        return f"{self.verdict.clip}, {frames}"

    @property
    def error(self) -> float:
        """How far its score lies on the wrong side of the threshold."""
        return abs(self.verdict.score - self.verdict.threshold)

    def to_json(self) -> dict[str, Any]:
        """Its row of `score`. A run adds its clip and its ends."""
        if self.frames is None:
            return self.verdict.row()
        first, last = self.frames
        run = {"clip": self.verdict.clip, "first_frame": first, "last_frame": last}
        return self.verdict.row() | run


def gathered(wrong: Iterable[tuple[Item, Verdict]]) -> list[Mistake]:
    """From pictures of one label in the order that they were read, worst first."""
    found = list[Mistake]()
    for item, verdict in wrong:
        new = Mistake(item, verdict, None if item.frame is None else (item.frame, item.frame))
        run = found[-1] if found and found[-1].item.source is item.source else None
        if run and run.frames and item.frame == run.frames[1] + 1:
            peak = max(run, new, key=lambda mistake: mistake.verdict.score)
            found[-1] = replace(peak, frames=(run.frames[0], item.position))
        else:
            found.append(new)
    return sorted(found, key=lambda mistake: -mistake.error)
