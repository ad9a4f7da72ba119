"""Recognises what principals wrote, by content, so that an output replaces only its own kind."""

import json
import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

_HEAD_BYTES = 1 << 12
_MAX_RECORD_BYTES = 64 << 20
TABLE_COLUMNS = ("data", "row", "column", "measured", "published", "same_classes")
VIDEO_MARK = "principals annotated video"  # the comment in an MP4 file's metadata


def png_mark(kind: str) -> dict[str, str]:
    """The text chunk that a PNG of some kind, such as `figure`, carries."""
    return {"Software": f"principals {kind}"}


def png_kind(path: Path) -> str | None:
    """The kind in a PNG's mark, or None if it has none."""
    head = _head(path)
    start = head.find(chunk := b"tEXtSoftware\0principals ")
    if not head.startswith(b"\x89PNG") or start < 0:
        return None
    length = int.from_bytes(head[start - 4 : start], "big")
    return head[start + len(chunk) : start + len(b"tEXt") + length].decode("latin-1")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _has_fields(fields: set[str], path: Path, first_line: bool = False) -> bool:
    with path.open("rb") as file:
        text = (file.readline if first_line else file.read)(_MAX_RECORD_BYTES)
    try:
        record = json.loads(text)
    except ValueError, RecursionError:
        return False
    return isinstance(record, dict) and fields <= record.keys()


def _is_page(title: str, path: Path) -> bool:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = _head(path).decode("latin-1")
    return policy in head and f"<title>{title}</title>" in head


def _is_export(path: Path) -> bool:
    """Looks for the metadata entries as protobuf encodes them, which needs no onnx."""
    entries = (b"\n%c%s\x12" % (len(key), key) for key in (b"threshold", b"reading", b"spec"))
    return _contains(path, *entries)


def _is_annotated_video(path: Path) -> bool:
    return _head(path)[4:8] == b"ftyp" and _contains(path, VIDEO_MARK.encode())


def _contains(path: Path, *entries: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.rfind(entry) >= 0 for entry in entries)


def _is_bench_page(path: Path) -> bool:
    """It opens with its own name, and then holds nothing, a table of ours, or its figure."""
    title, _, body = _head(path).replace(b"\r", b"").decode("latin-1").partition("\n")
    ours = not body.strip() or body.lstrip().startswith("| data |  |")
    return title.startswith(f"# {path.stem}: ") and (ours or f"]({path.stem}.png)" in body)


def _is_bench_figure(path: Path) -> bool:
    """Release 0.1 marked no PNG, but the page beside a figure shows it."""
    page = path.with_suffix(".md")
    return png_kind(path) == "figure" or (
        page.is_file() and _is_bench_page(page) and f"]({path.name})".encode() in page.read_bytes()
    )


# Every kind of output that is not a safetensors container, with the test for it.
RECOGNISERS: dict[str, Callable[[Path], bool]] = {
    "audit record": partial(_has_fields, {"format", "eps", "auroc", "gradients_masked"}),
    "audit report": partial(_is_page, "Robustness audit"),
    "evaluation record": partial(_has_fields, {"format", "auroc", "detected", "missed"}),
    "evaluation report": partial(_is_page, "Evaluation"),
    "leak record": partial(_has_fields, {"format", "features", "dropped", "alpha", "beta"}),
    "leak evaluation": partial(_has_fields, {"Err", "Grad", "Pert not found", "clean"}),
    "list of attacked images": partial(
        _has_fields, {"path", "frame", "anomalous", "files", "score"}, first_line=True
    ),
    "ONNX export": _is_export,
    "video": _is_annotated_video,
    "figure": lambda path: png_kind(path) == "figure",
    "bench page": _is_bench_page,
    "bench table": lambda path: _head(path).startswith(",".join(TABLE_COLUMNS).encode()),
    "bench figure": _is_bench_figure,
}
