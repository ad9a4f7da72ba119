"""Writes a clip's overlays as a video, with each frame's verdict under it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from PIL import Image, ImageDraw, ImageFont

from principals.data.sources import Failure
from principals.errors import PrincipalsError
from principals.support import storage
from principals.support.outputs import VIDEO_MARK
from principals.verdicts import Verdict

_TICK = Fraction(1, 90_000)  # seconds; frames keep their own times, however uneven
_FLAGGED, _NORMAL = (190, 10, 20), (30, 34, 42)


@contextmanager
def annotated_video(
    path: storage.PathLike, inputs: Iterable[storage.PathLike] = ()
) -> Iterator[Callable[[Verdict | Failure], None]]:
    """Gives a function that takes one clip's verdicts, made with `overlay=True`, in order.

    The MP4 file appears when the block ends. Ctrl-C keeps what was written, since that is how a
    camera's recording ends.
    """
    if Path(path).suffix.lower() != ".mp4":
        raise PrincipalsError(f"an annotated video is an MP4 file, so {path} must end in .mp4")
    storage.check_output(path, "video", inputs)
    interrupt = None
    with (
        suppress(_NoFrames),
        storage.atomic(path) as scratch,
        scratch.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
    ):
        container.metadata["comment"] = VIDEO_MARK
        encoder = _Encoder(container)
        try:
            yield encoder.add
        except KeyboardInterrupt as error:
            interrupt = error
        encoder.finish()
    if interrupt:
        raise interrupt


class _NoFrames(Exception):
    """There is nothing to write, so an earlier file stays as it is."""


class _Encoder:
    def __init__(self, container: OutputContainer) -> None:
        self.container = container
        self.stream: av.VideoStream | None = None
        self.clip: str | None = None
        self.ticks = -1

    def add(self, verdict: Verdict | Failure) -> None:
        if isinstance(verdict, Failure):
            return
        if verdict.overlay is None or verdict.time is None:
            raise PrincipalsError("an annotated video needs frames of video, with overlay=True")
        picture = _captioned(verdict.overlay, verdict)
        if self.stream is None:
            self.stream, self.clip = self._start(picture.size, verdict.fps or 1), verdict.clip
        if verdict.clip != self.clip:
            raise PrincipalsError("an annotated video shows one clip")
        frame = av.VideoFrame.from_image(picture)
        self.ticks = max(self.ticks + 1, round(verdict.time / _TICK))
        frame.pts, frame.time_base = self.ticks, _TICK
        self.container.mux(self.stream.encode(frame))

    def finish(self) -> None:
        if self.stream is None:
            raise _NoFrames
        self.container.mux(self.stream.encode())

    def _start(self, size: tuple[int, int], fps: float) -> av.VideoStream:
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        stream = self.container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), options
        )
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        (codec.width, codec.height), codec.pix_fmt, codec.time_base = size, "yuv420p", _TICK
        return stream


def _captioned(overlay: Image.Image, verdict: Verdict) -> Image.Image:
    """The overlay above a bar that is red if the frame is flagged. H.264 needs even sides."""
    letters = max(10, overlay.width // 36)
    width, height = overlay.width, overlay.height + 2 * letters
    size = (width + width % 2, height + height % 2)
    picture = Image.new("RGB", size, _FLAGGED if verdict.anomalous else _NORMAL)
    picture.paste(overlay)
    state = f"ANOMALOUS: {verdict.reason}" if verdict.anomalous else "normal"
    ImageDraw.Draw(picture).text(
        (letters // 2, overlay.height + letters),
        f"{verdict.time:.2f} s   score {verdict.score:.3g}   {state}",
        font=ImageFont.load_default(letters),
        anchor="lm",
    )
    return picture
