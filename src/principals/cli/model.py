"""`calibrate`, `update`, `info` and `export`: commands about one model file."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from principals.cli.common import (
    BAD_INPUT,
    SUSPECTS,
    Data,
    Device,
    Fps,
    KeepSuspects,
    ModelPath,
    output,
    print_findings,
)
from principals.support.text import plain


def calibrate(
    model_path: ModelPath,
    data: Data,
    false_alarms: Annotated[float, Option(help="The share of good images to flag.")] = 0.01,
    new_path: Annotated[Path | None, output("Write here, and leave MODEL as it is.")] = None,
    line_changed: Annotated[
        bool, Option("--line-changed", help="Forget the good pictures behind the old threshold.")
    ] = False,
    keep_suspects: KeepSuspects = False,
    fps: Fps = None,
    device: Device = "auto",
) -> None:
    """Set a model's threshold again, with more good data."""
    from principals import load
    from principals.support import storage

    model, target = load(model_path, device), new_path or model_path
    storage.check_output(target, "model", data)
    before = model.thresholds()
    failures = model.calibrate(data, false_alarms, line_changed, keep_suspects, fps)
    model.save(target)
    for name, now in model.thresholds().items():
        print(f"{name}: was {before[name]:.6g}, now {now:.6g}")
    print(*model.calibration.sentences(), sep="\n")
    print_findings(SUSPECTS, model.suspects)
    if failures:
        raise typer.Exit(BAD_INPUT)


def update(
    model_path: ModelPath,
    data: Data,
    new_path: Annotated[Path | None, output("Write here, and leave MODEL as it is.")] = None,
    defects: Annotated[
        list[str] | None, Option(help="Known defects; nothing is written if one would now pass.")
    ] = None,
    fps: Fps = None,
    device: Device = "auto",
) -> None:
    """Teach a model its false alarms, or a new variant, from good pictures."""
    from principals import load
    from principals.support import storage

    model, target = load(model_path, device), new_path or model_path
    storage.check_output(target, "model", data)
    report = model.update(data, defects or None, fps)
    model.save(target)
    print(f"wrote {plain(target)}: {report}")
    print(f"self-check on the new pictures: {report.self_check}")
    print("No score has risen, so the stated false-alarm rate still holds for the first pictures.")
    print("Defects that resemble the new pictures may now pass, and earlier certificates lapse.")


def info(
    model_path: ModelPath,
    as_json: Annotated[bool, Option("--json", help="Print the file's metadata.")] = False,
) -> None:
    """Describe a model."""
    from principals.model import load
    from principals.model_file import FORMAT

    model = load(model_path, "cpu")
    if as_json:
        print(json.dumps({"format": FORMAT, **model.describe()}, indent=2))
        return
    for name, value in {"format": FORMAT, **model.summary()}.items():
        print(f"{name:16}{plain(value)}")


def export(model_path: ModelPath, path: Annotated[Path, output("The ONNX file to write.")]) -> None:
    """Write a model as ONNX, and check it in onnxruntime."""
    from principals import exporting

    gap = exporting.export(model_path, path)
    print(f"wrote {plain(path)}; it matches the library to {gap:.1g}")
