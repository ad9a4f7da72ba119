"""Peak memory of `fit` and `score` as the data grows, on Linux.

python benchmarks/memory.py [paired] [certified] [video]
"""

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


def images(root, counts, *options):
    rng = np.random.default_rng(0)
    (root / "images").mkdir()
    for first, count in pairwise([0, *counts]):
        for at in range(first, count):
            coarse = Image.fromarray(rng.integers(100, 156, (16, 16, 3), np.uint8))
            coarse.resize((128, 128)).save(root / f"images/{at}.jpg")
        both(f"{count:,} images of 128x128", root / "images", root / "model", *options)


def video(root):
    for minutes in (20, 60):
        clip = write_video(root / f"{minutes}.mp4", 600 * minutes)
        both(f"{minutes} minutes of 96x64 video at 10 frames/s", clip, root / "model")


CASES = {
    "paired": lambda root: images(root, (1000, 10_000), "--size", 154),
    "certified": lambda root: images(root, (2000, 20_000), "--method", "certified"),
    "video": video,
}

print("| Command | Data | Peak memory | Time |\n| --- | --- | --: | --: |")
for name in sys.argv[1:] or CASES:
    with tempfile.TemporaryDirectory() as scratch:
        CASES[name](Path(scratch))
