"""Times `score` on files against bare decoding plus the bare model, and prints a table.

    OMP_NUM_THREADS=1 python benchmarks/decoding.py

The files are made up on the spot. Figures are processor time, which threads cannot hide and other
programs disturb little; contestants take turns, and each figure is the median of its runs.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import av
import numpy as np
import tifffile
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image

import principals

RUNS, BATCH = 5, 8
TIFFS = {
    "TIFF, 8-bit RGB, LZW": (1, {"compression": "lzw"}),
    "TIFF, 16-bit RGB, tiles, Deflate": (257, {"compression": "zlib", "tile": (128, 128)}),
    "TIFF, 16-bit RGB, uncompressed": (257, {}),
}


def scenes(count, height, width):
    """A drifting colour pattern with sensor noise, as uint8 (N, H, W, 3)."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:height, :width]
    pattern = np.dstack([np.sin(x / (9 + tint)) * np.cos(y / 17) for tint in range(3)])
    pattern = (120 + 90 * pattern).astype(np.uint8)
    grain = rng.integers(0, 6, (count, height, width, 1), np.uint8)
    return np.stack([np.roll(pattern, at, 1) for at in range(count)]) + grain


def write_video(path, frames):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=10, options={"preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        file.mux(stream.encode())


def decode_video(path):
    to_rgb = VideoReformatter()
    with av.open(path) as file:
        return [to_rgb.reformat(f, format="rgb24").to_ndarray() for f in file.decode(video=0)]


def decode_all(read, folder):
    return [read(path) for path in sorted(folder.iterdir())]


def read_jpeg(path):
    return np.array(Image.open(path))


@torch.no_grad()
def bare_model(model, pictures):
    """Scale and resize each picture once, then run the network on batches."""
    frontend, white = model.scorer.frontend, np.iinfo(pictures[0].dtype).max
    planes = (torch.from_numpy(picture).permute(2, 0, 1)[None] for picture in pictures)
    small = torch.cat([frontend.convert(x.contiguous().float().div_(white)) for x in planes])
    return [model.scorer(x.repeat(1, frontend.frames, 1, 1)) for x in small.split(BATCH)]


def race(name, model, data, decode):
    pictures = decode()
    contestants = (partial(model.score, data), decode, partial(bare_model, model, pictures))
    seconds = [[] for _ in contestants]
    for _ in range(1 + RUNS):
        for contestant, own in zip(contestants, seconds, strict=True):
            start = time.process_time()
            contestant()
            own.append(time.process_time() - start)
    ours, decoding, network = (1000 * median(own[1:]) / len(pictures) for own in seconds)
    ratio = ours / (decoding + network)
    print(f"| {name} | {ours:.2f} | {decoding:.2f} | {network:.2f} | {ratio:.2f} |", flush=True)


def main(root):
    print("| 640x480, ms for each picture | `score` | Bare decoding | Bare model | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    frames = scenes(96, 480, 640)
    options = {"method": "certified", "steps": 1, "device": "cpu"}
    for at, (name, (gain, layout)) in enumerate(TIFFS.items()):
        (folder := root / str(at)).mkdir()
        stills = frames[:32] * np.min_scalar_type(gain).type(gain)
        for number, still in enumerate(stills):
            tifffile.imwrite(folder / f"{number}.tif", still, **layout)
        model = principals.fit(stills[:8], kind="local", **options)
        race(name, model, folder, partial(decode_all, tifffile.imread, folder))
    (folder := root / "jpeg").mkdir()
    for number, still in enumerate(frames[:32]):
        Image.fromarray(still).save(folder / f"{number}.jpg")
    race("JPEG", model, folder, partial(decode_all, read_jpeg, folder))
    write_video(clip := root / "clip.mp4", frames)
    model = principals.fit(frames[:40], fps=10, **options)
    race("H.264 in MP4", model, clip, partial(decode_video, clip))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
