"""Repeats work on a GPU without Python, which is slower to launch a small kernel than it runs."""

from collections.abc import Callable, Iterator

import torch

_REHEARSALS = 3  # libraries and optimisers make their state in the first runs


def replays(work: Callable[[], None], device: torch.device) -> Iterator[None]:
    """Do `work` once each time that this is advanced. CUDA records it as a graph, and replays that.

    A replay runs no Python. So `work` must never wait for the device, and whatever differs from one
    run to the next must be drawn on the device or lie in a tensor that is changed in place.
    """
    if device.type == "cuda":
        own, usual = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        for _ in range(_REHEARSALS):
            own.wait_stream(usual)
            with torch.cuda.stream(own):
                work()
            usual.wait_stream(own)
            yield
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=own, capture_error_mode="thread_local"):
            work()
        work = graph.replay
    while True:
        work()
        yield
