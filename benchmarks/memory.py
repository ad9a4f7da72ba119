"""Peak memory of `fit` and `score` as the data grows: python benchmarks/memory.py (Linux)."""

import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image


def measure(label, *arguments):
    start, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-m", "principals", *map(str, arguments)], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    seconds = time.perf_counter() - start
    print(
        f"| `{arguments[0]}` | {label} | {usage.ru_maxrss / 1024:.0f} MB | {seconds:.0f} s |",
        flush=True,
    )


def both(label, data, model, *options):
    measure(label, "fit", data, "--steps", 20, "-o", model, *options)
    measure(label, "score", model, data)


def write_video(path, frames):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=96, height=64)
        for at in range(frames):
            frame = np.full((64, 96, 3), 160, np.uint8)
            frame[20:36, at % 90 : at % 90 + 6] = 30
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())
    return path


with tempfile.TemporaryDirectory() as scratch:
    root, rng = Path(scratch), np.random.default_rng(0)
    (root / "images").mkdir()
    print("| Command | Data | Peak memory | Time |\n| --- | --- | --: | --: |")
    sizes = {"paired": (1000, 10_000), "certified": (2000, 20_000)}
    counts = sorted(count for pair in sizes.values() for count in pair)
    for first, count in pairwise([0, *counts]):
        for at in range(first, count):
            coarse = Image.fromarray(rng.integers(100, 156, (16, 16, 3), np.uint8))
            coarse.resize((128, 128)).save(root / f"images/{at}.jpg")
        method = next(name for name, pair in sizes.items() if count in pair)
        label = f"`{method}`, {count:,} images of 128x128"
        both(label, root / "images", root / "model", "--method", method)
    for minutes in (20, 60):
        video = write_video(root / f"{minutes}.mp4", 600 * minutes)
        both(f"{minutes} minutes of 96x64 video at 10 frames/s", video, root / "model")
