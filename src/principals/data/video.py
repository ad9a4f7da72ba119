"""Video files, decoded one upright frame at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import torch
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from torch import Tensor

from principals.data.pixels import check_area
from principals.errors import PrincipalsError

# Plain containers only: a playlist named like a video would make FFmpeg open other files or URLs.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,flv,asf,h264,hevc,m4v,mpegvideo,mjpeg,ogg"


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as video,
        ):
            if not video.streams.video:
                raise PrincipalsError("it has no video stream")
            if (codec := video.streams.video[0].codec_context) is None:
                raise PrincipalsError("truncated, damaged or in an unknown codec")
            check_area(codec.height, codec.width)
            yield video
    except (av.FFmpegError, OSError) as error:
        raise PrincipalsError(f"truncated, damaged or not a video ({error.strerror})") from None


def probe(path: Path) -> tuple[int, float]:
    """Count the frames and find their rate, without decoding. Refuses a truncated file."""
    with _opened(path) as video:
        stream = video.streams.video[0]
        fps = float(stream.average_rate or stream.guessed_rate or 25)
        frames, packets, end = 0, 0, 0.0
        for packet in video.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.size:
                if packet.is_corrupt:
                    raise PrincipalsError(f"truncated or damaged at frame {frames}")
                packets += 1
                frames += not packet.is_discard
        promised = (video.duration or 0) / av.time_base
        if not frames or (end + 2 / fps < promised and packets != stream.frames and end):
            raise PrincipalsError(f"truncated: it stops at {end:.1f} s of {promised:.1f} s")
        return frames, fps


def decode(path: Path, fps: float) -> Iterator[tuple[float, Tensor]]:
    """Yield each frame's time in seconds from the first, and its RGB pixels as (3, H, W) uint8."""
    with _opened(path) as video:
        to_rgb = VideoReformatter()  # one for the whole file: setting it up costs more than a frame
        origin: float | None = None
        time = -1 / fps
        for frame in video.decode(video=0):
            check_area(frame.height, frame.width)
            if origin is None:
                origin = frame.time
            stamp = -1.0 if frame.time is None or origin is None else frame.time - origin
            time = stamp if stamp > time else time + 1 / fps  # stamps can be absent or unordered
            pixels = to_rgb.reformat(frame, format="rgb24").to_ndarray()
            upright = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
            yield time, torch.from_numpy(upright).permute(2, 0, 1)
