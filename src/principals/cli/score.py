"""`score`."""

import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from principals.alarms import MAX_GAP, MIN_SECONDS, Alarms
from principals.cli.common import ANOMALY_FOUND, BAD_INPUT, Device, Fps, ModelPath
from principals.cli.judging import MinArea, Threshold, load_model, until_stopped
from principals.cli.rows import Format
from principals.errors import PrincipalsError

_DATA = "Images, folders, videos, a named set, a camera's URL, or - for paths on standard input."


def _seconds(text: str) -> Any:
    return Option(metavar="SECONDS", help=text)


def score(
    model_path: ModelPath,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA)],
    form: Annotated[Format, Option("--format")] = Format.table,
    threshold: Threshold = None,
    min_area: MinArea = 0,
    overlays: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each picture's heat and regions on it.")
    ] = None,
    heatmaps: Annotated[
        Path | None, Option(metavar="DIR", help="Write each bare heat map.")
    ] = None,
    fail_on_anomaly: Annotated[
        bool, Option("--fail-on-anomaly", help="Exit with status 1 if anything is flagged.")
    ] = False,
    watch: Annotated[
        bool, Option("--watch", help="Keep judging the files that appear in these folders.")
    ] = False,
    settle: Annotated[float, _seconds("How long a watched file must stay unchanged.")] = 0.5,
    reconnect: Annotated[float, _seconds("How long to keep trying a lost camera.")] = math.inf,
    events: Annotated[
        bool, Option("--events", help="Print a row for each event in video, not each frame.")
    ] = False,
    min_duration: Annotated[
        float, _seconds("How long frames must be flagged for an event to start.")
    ] = MIN_SECONDS,
    max_gap: Annotated[float, _seconds("The longest unflagged gap within one event.")] = MAX_GAP,
    annotated_video: Annotated[
        Path | None, Option(metavar="FILE.mp4", help="Write the clip with its overlays.")
    ] = None,
    fps: Fps = None,
    device: Device = "auto",
) -> None:
    """Give a verdict on each image or frame."""
    alarms, model = Alarms(min_duration, max_gap), load_model(model_path, device, threshold)

    from principals.cli.inputs import choose
    from principals.cli.results import Pictures, Report

    inputs = choose(model, data, fps, watch, settle, reconnect)
    with until_stopped() if inputs.endless else nullcontext(), ExitStack() as outputs:
        takers = []
        if annotated_video:
            from principals import annotating

            if not inputs.is_one_clip:
                raise PrincipalsError("--annotated-video takes one video, or one camera")
            recording = annotating.annotated_video(annotated_video, [model_path, *inputs.files])
            takers.append(outputs.enter_context(recording))
        pictures = Pictures(model, inputs, heatmaps, overlays)
        report = outputs.enter_context(Report(form, events, inputs.live, alarms, pictures))
        drawn = bool(overlays or annotated_video)
        for result in inputs.verdicts(heat=bool(heatmaps), overlay=drawn, min_area=min_area):
            for take in (*takers, report.add):
                take(result)
    flagged = fail_on_anomaly and report.flagged > 0
    raise typer.Exit(BAD_INPUT if report.unreadable else ANOMALY_FOUND * flagged)
