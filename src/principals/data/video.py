"""Video files and live streams, decoded one upright frame at a time and timed as FFmpeg does."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from time import monotonic
from typing import NamedTuple

import av
import numpy as np
import torch
from av.container import InputContainer
from av.format import Flags
from av.video.reformatter import VideoReformatter
from torch import Tensor

from principals.data.files import Encoded, open_binary
from principals.data.formats.raster import Values, check_area, declared_white, turned
from principals.errors import PrincipalsError

# Plain containers only: a playlist named like a video would make FFmpeg open other files or URLs.
_CONTAINERS = (
    "mov,avi,matroska,mpeg,mpegts,flv,asf,ogg,mxf,nut,dhav,dv,ivf,yuv4mpegpipe,ser,cine,"
    "h264,hevc,h263,m4v,mpegvideo,obu,mjpeg,mpjpeg,jpeg_pipe"
)
_LIVE = {
    "format_whitelist": f"{_CONTAINERS},rtsp,live_flv",
    "protocol_whitelist": "tcp,tls,http,https,rtmp,rtmps,rtp,udp",  # so no local file
    "rtsp_transport": "tcp",  # UDP loses packets, and a smeared frame looks like an anomaly
    "tls_verify": "1",
    "analyzeduration": "500000",  # microseconds; frames wait while FFmpeg studies the stream
    "fflags": "-genpts",
}
_STATES_ITS_LENGTH = ("mov", "matroska", "flv", "asf", "mxf")
_TRANSPORT_PACKETS = (188, 192, 204)  # bytes
_UNKNOWN_LENGTH = 1 << 30  # frames, in an AVI that was written to a pipe
_JUMP_SECONDS = 10  # a longer gap in a transport stream is a join, as FFmpeg has it
_TRIAL_PACKETS = 32
_DEFAULT_FPS = 25.0
NO_FRAMES = "truncated or damaged: none of its frames can be decoded"


class Recording(NamedTuple):
    """What a pass over a file's packets shows."""

    packets: int  # usually one for each frame
    fps: float
    timed: bool  # whether the file states its rate
    deep: bool
    white: int | None  # see Raster
    damage: str | None


class LiveFrame(NamedTuple):
    """A frame of a stream. It is turned into pixels only if they are asked for."""

    time: float  # seconds from the first
    fps: float
    pixels: Callable[[], Tensor]
    white: int | None  # see Raster
    damaged: bool  # whether it, or something since the frame before, could not be decoded cleanly


@contextmanager
def _opened(encoded: Encoded) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # With genpts, PyAV would make up times that are one frame late where a file has none.
    options = {"format_whitelist": _CONTAINERS, "fflags": "-genpts"}
    try:
        with (
            open_binary(encoded) as file,
            av.open(file, "r", container_options=options) as video,
        ):
            yield video, _video_stream(video)
    except (av.FFmpegError, OSError) as error:
        raise PrincipalsError(f"truncated, damaged or not a video ({error.strerror})") from None


def _video_stream(video: InputContainer) -> av.VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((s for s in video.streams.video if not s.disposition & cover), None)
    if stream is None:
        raise PrincipalsError("it has no video stream")
    if (codec := stream.codec_context) is None:
        raise PrincipalsError("truncated, damaged or in an unknown codec")
    if codec.width:  # unknown until the first key frame
        check_area(codec.height, codec.width)
    if codec.name == "h264":
        codec.thread_count = 1  # on several, FFmpeg neither conceals nor reports damage
    return stream


def is_video(encoded: Encoded) -> bool:
    """Whether FFmpeg finds a video stream in this."""
    try:
        with _opened(encoded):
            return True
    except PrincipalsError:
        return False


def _packets(video: InputContainer, faults: list[str]) -> Iterator[av.Packet[av.stream.Stream]]:
    """The packets of all streams, as far as they can be read."""
    try:
        yield from (packet for packet in video.demux() if packet.size)
    except av.FFmpegError as error:
        if video.format.name != "mpjpeg":  # whose last boundary always looks like a cut
            faults.append(f"truncated or damaged: its end cannot be read ({error.strerror})")
    except IndexError:  # PyAV's last step, if a stream first appeared part of the way through
        return


def probe(encoded: Encoded) -> Recording:
    """Count the packets, find their rate and look for signs of damage, without decoding."""
    with _opened(encoded) as (video, stream):
        container = video.format.name.partition(",")[0]
        faults, stamps, packets, shown, end, last = list[str](), list[int](), 0, 0, 0.0, 0
        for packet in _packets(video, faults):
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream_index == stream.index:
                # Joining whole transport streams breaks their counters, which sets this flag too.
                if packet.is_corrupt and container != "mpegts":
                    faults.append(f"truncated or damaged at frame {shown}")
                packets, shown, last = packets + 1, shown + (not packet.is_discard), packet.pos or 0
                stamps += [] if packet.dts is None else [packet.dts]
        if not shown:
            raise PrincipalsError(NO_FRAMES)
        steps = np.diff(stamps) * float(stream.time_base or 0)
        fps, timed = _rate(video, stream, steps[steps > 0])
        promised = (video.duration or 0) / av.time_base
        stops_early = end + 1 / fps + steps.max(initial=1 / fps) < promised
        if container in _STATES_ITS_LENGTH and end and stops_early and packets != stream.frames:
            faults.append(f"truncated: it stops at {end:.1f} s of {promised:.1f} s")
        # FFmpeg shortens an AVI's duration in proportion to the bytes that are missing.
        if container == "avi" and (stream.duration or 0) < stream.frames < _UNKNOWN_LENGTH:
            faults.append("truncated: it is shorter than its header says")
        if container == "mpegts" and _ends_within_a_packet(encoded, last):
            faults.append("truncated: it stops in the middle of a packet")
        layout = stream.codec_context.format
        deep, white = (_bits(layout) > 8, _white(layout)) if layout else (False, None)
        return Recording(shown, fps, timed, deep, white, faults[-1] if faults else None)


def _rate(video: InputContainer, stream: av.VideoStream, steps: Values) -> tuple[float, bool]:
    """Frames a second, and whether the file says so. `steps` are the seconds between packets."""
    is_bare = Flags.no_timestamps in Flags(video.format.flags)
    if is_bare or video.format.name in ("jpeg_pipe", "mpjpeg"):
        if not stream.codec_context.framerate:
            return _DEFAULT_FPS, False
        return float(stream.guessed_rate or stream.codec_context.framerate), True
    stated = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    if not len(steps):
        return next(iter(stated), _DEFAULT_FPS), True
    # Headers can give the clock's rate for the frames', and a clock can round each step.
    usual = 1 / float(np.median(steps))
    return next((rate for rate in stated if abs(rate / usual - 1) < 0.07), usual), True


def _ends_within_a_packet(encoded: Encoded, boundary: int) -> bool:
    size = len(encoded) if isinstance(encoded, bytes) else os.path.getsize(encoded)
    return all(size % packet and (size - boundary) % packet for packet in _TRANSPORT_PACKETS)


def count_frames(encoded: Encoded, probed: Recording) -> int:
    """How many frames decode: one for each packet, if a trial of the first few bears that out."""
    with _opened(encoded) as (video, stream):
        trial = sum(1 for _ in _frames(video, stream, [], _TRIAL_PACKETS))
    if trial == min(_TRIAL_PACKETS, probed.packets) and not probed.damage:
        return probed.packets
    with _opened(encoded) as (video, stream):
        return sum(1 for _ in _frames(video, stream, []))


def _frames(
    video: InputContainer, stream: av.VideoStream, faults: list[str], most: int | None = None
) -> Iterator[av.VideoFrame]:
    """Every frame that decodes from the first `most` packets. Damage is noted in `faults`."""
    own = (packet for packet in _packets(video, faults) if packet.stream_index == stream.index)
    done, anchored = 0, False  # before its first key frame, a whole recording has errors too
    for packet in chain(islice(own, most), [None]):
        anchored = anchored or packet is None or packet.is_keyframe
        try:
            frames = stream.codec_context.decode(packet)
            damaged = any(frame.is_corrupt for frame in frames)
        except av.FFmpegError:
            frames, damaged = [], True
        if damaged and anchored and not faults:
            faults.append(f"truncated or damaged near frame {done}")
        done += len(frames)
        yield from frames
    if not done:
        faults.append(NO_FRAMES)


def decode(
    encoded: Encoded, fps: float, wanted: Iterator[int] | None = None
) -> Iterator[tuple[float, Tensor]]:
    """Yield each frame's time in seconds from the first, and its pixels as (C, H, W).

    `wanted` picks frames by ascending index. Damage is raised after the last frame that decodes.
    """
    wanted = count() if wanted is None else wanted
    faults: list[str] = []
    with _opened(encoded) as (video, stream):
        clock, to_pixels = _Clock(video, stream, fps), None
        index = next(wanted, None)
        for position, frame in enumerate(_frames(video, stream, faults)):
            time, to_pixels = clock.time_of(frame), to_pixels or _Converter(frame)
            if position == index:
                yield time, to_pixels(frame)
                index = next(wanted, None)
            if index is None:
                break
    if faults:
        raise PrincipalsError(faults[0])


def receive(url: str, timeout: float, fps: float | None = None) -> Iterator[LiveFrame]:
    """The frames of a live stream as they arrive, until it closes or is silent for `timeout` s.

    Times come from `fps`, else from the stream, else from each frame's arrival. Errors never quote
    the URL, as PyAV's own do.
    """
    options = _LIVE.copy()
    if authorities := ssl.get_default_verify_paths().cafile:  # which SSL_CERT_FILE overrides
        options["ca_file"] = authorities
    try:
        with av.open(url, options=options, timeout=timeout) as video:
            stream = _video_stream(video)
            if video.duration:
                raise PrincipalsError("it is a recording; download it, and score the file")
            rate, timed = _rate(video, stream, np.zeros(0))
            clock, to_pixels, start = _Clock(video, stream, rate), None, None
            faults: list[str] = []
            for index, frame in enumerate(_frames(video, stream, faults)):
                to_pixels, start = to_pixels or _Converter(frame), start or monotonic()
                if fps:
                    time, rate = index / fps, fps
                elif timed:
                    time = clock.time_of(frame)
                else:
                    time = monotonic() - start
                    rate = index / time if time > 1 else rate
                pixels = partial(to_pixels, frame)
                yield LiveFrame(time, rate, pixels, _white(frame.format), bool(faults))
                faults.clear()
    except (av.FFmpegError, OSError) as error:
        raise PrincipalsError(f"the stream cannot be opened ({error.strerror})") from None


class _Clock:
    """Times that always advance, from stamps that may be missing, repeat or start again."""

    def __init__(self, video: InputContainer, stream: av.VideoStream, fps: float) -> None:
        self.step, self.tick = 1 / fps, float(stream.time_base or 0)
        self.may_jump = Flags.ts_discont in Flags(video.format.flags)
        self.time = -self.step
        self.origin: float | None = None
        self.last_pts: int | None = None
        self.pts_in_order = True

    def time_of(self, frame: av.VideoFrame) -> float:
        """The next frame's time, in seconds from the first."""
        expected = self.time + self.step
        if (ticks := self._stamp(frame)) is None:
            self.time = expected
        else:
            stamp = ticks * self.tick
            if self.origin is None or (
                self.may_jump and not self.time < stamp - self.origin < expected + _JUMP_SECONDS
            ):
                self.origin = stamp - expected
            self.time = stamp - self.origin if stamp - self.origin > self.time else expected
        return round(self.time, 9)

    def _stamp(self, frame: av.VideoFrame) -> int | None:
        """Presentation stamps, unless the file has none or has them in decoding order."""
        back = frame.pts is not None and self.last_pts is not None and frame.pts < self.last_pts
        if back and self.pts_in_order and not self.may_jump:
            self.pts_in_order, self.origin = False, None
        self.last_pts = frame.pts
        return frame.pts if frame.pts is not None and self.pts_in_order else frame.dts


class _Converter:
    """Frames to upright pixels. There is one for a file: setting up costs more than a frame."""

    def __init__(self, first: av.VideoFrame) -> None:
        self.reformatter = VideoReformatter()
        self.turn = (False, False, False)
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            # The matrix shows the stored point (x, y) at (a x + c y, b x + d y).
            (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
            self.turn = (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)

    def __call__(self, frame: av.VideoFrame) -> Tensor:
        check_area(frame.height, frame.width)
        layout = frame.format
        if 8 < _bits(layout) <= 16 and _is_grey(layout):  # a sensor's own counts, unscaled
            plane, order = frame.planes[0], ">u2" if layout.is_big_endian else "<u2"
            rows = np.frombuffer(bytes(plane), order).reshape(frame.height, -1, 1)
            values: Values = rows[:, : frame.width].astype(np.uint16)
        else:
            form = "rgb48le" if _bits(layout) > 8 else "rgb24"
            rgb = self.reformatter.reformat(frame, format=form, interpolation="BICUBIC")
            values = rgb.to_ndarray()
        return torch.from_numpy(np.ascontiguousarray(turned(values, *self.turn))).permute(2, 0, 1)


def _bits(layout: av.VideoFormat) -> int:
    return layout.components[0].bits


def _white(layout: av.VideoFormat) -> int | None:
    if (bits := _bits(layout)) <= 8:
        return None
    return declared_white(bits) if _is_grey(layout) else 65535


def _is_grey(layout: av.VideoFormat) -> bool:
    return layout.name.startswith("gray")
