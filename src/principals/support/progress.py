"""Messages and progress, on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

from rich.console import Console

log = logging.getLogger("principals")
console = Console(stderr=True)

QUIET_SECONDS = 1.0  # work shorter than this shows nothing
LINE_SECONDS = 15.0  # between lines, where there is no terminal to draw a bar on


def track[T](
    items: Iterable[T],
    task: str,
    total: int | None = None,
    weight: Callable[[T], int] = lambda _: 1,
) -> Iterator[T]:
    """Yield `items`, showing the time left: a bar on a terminal, a log line now and then off it."""
    interactive = console.is_terminal or console.is_jupyter
    start = last = time.monotonic()
    rest, done = iter(items), 0
    for item in rest:
        yield item
        now, done = time.monotonic(), done + weight(item)
        del item  # it may be large, and the next one is about to be made
        if not total or done >= total:
            continue
        if interactive and now - start > QUIET_SECONDS:
            from rich.progress import Progress

            with Progress(
                console=console, transient=True, redirect_stdout=sys.stdout.isatty()
            ) as bar:
                line = bar.add_task(task, total=total, completed=done)
                for later in rest:
                    yield later
                    bar.advance(line, weight(later))
                    del later
        elif now - last > LINE_SECONDS:
            left = timedelta(seconds=round((now - start) * (total - done) / done))
            log.info("%s: %.0f%%, %s left", task, 100 * done / total, left)
            last = now
