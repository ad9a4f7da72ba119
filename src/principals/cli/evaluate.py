"""`evaluate`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from principals.cli.common import BAD_INPUT, Device, JsonPath, ModelPath, output, print_table
from principals.errors import PrincipalsError
from principals.support.text import plain

if TYPE_CHECKING:
    from principals.evaluating import Evaluation
    from principals.evaluating.mistakes import Mistake

DATA = (
    "A folder with good/ and a folder for each type of defect, a named set, or videos with "
    "--labels."
)
LISTED = 20  # of the misses, and of the false alarms


def evaluate(
    model_path: ModelPath,
    data: Annotated[list[str] | None, Argument(metavar="[DATA]...", help=DATA)] = None,
    normal: Annotated[list[str] | None, Option(help="Normal test data.")] = None,
    anomalous: Annotated[list[str] | None, Option(help="Anomalous test data.")] = None,
    labels: Annotated[Path | None, Option(help="A CSV: video, first_frame, last_frame.")] = None,
    masks: Annotated[Path | None, Option(help="A folder of defect masks: NAME_mask.png.")] = None,
    threshold: Annotated[
        float | None, Option(help="Scores above this are flags; the model's own.")
    ] = None,
    json_path: JsonPath = None,
    report: Annotated[Path | None, Option(help="Write a page with the mistakes, as HTML.")] = None,
    use_row: Annotated[
        int | None, Option(min=1, help="Save this row of the table as the model's threshold.")
    ] = None,
    new_path: Annotated[Path | None, output("With --use-row: leave MODEL, and write here.")] = None,
    device: Device = "auto",
) -> None:
    """Measure a model on labelled data, with no attack."""
    if bool(normal) != bool(anomalous) or bool(data) == bool(normal):
        raise PrincipalsError("give either DATA, or both --normal and --anomalous")
    if new_path and not use_row:
        raise PrincipalsError("-o writes a model with a new threshold, so it needs --use-row")
    from principals import evaluating, load
    from principals.support import storage

    target = (new_path or model_path) if use_row else None
    outputs = {"evaluation record": json_path, "evaluation report": report, "model": target}
    storage.check_outputs(outputs, [labels, *(data or ()), *(normal or ()), *(anomalous or ())])
    model = load(model_path, device)
    result = evaluating.evaluate(
        model, data or normal, anomalous or None, labels=labels, masks=masks, threshold=threshold
    )
    _show(result)
    if json_path:
        storage.write_text(json_path, json.dumps(result.to_json(), indent=2) + "\n")
    if report:
        from principals.report import write_report

        write_report(result, report)
    if use_row and target:
        model.calibration = result.calibration(use_row)
        model.save(target)
        print(f"\nwrote {plain(target)}: {model.calibration}")
    if result.failures:
        raise typer.Exit(BAD_INPUT)


def _show(result: Evaluation) -> None:
    threshold = result.model.threshold
    print(f"{result.normal} normal, {result.anomalous} anomalous; threshold {threshold:.6g}\n")
    print_table((name, *tally.cells()) for name, tally in result.summary.items())
    print()
    for name, text in result.measures().items():
        print(f"{name:19}{text}")
    print()
    types = ((name, *tally.cells()) for name, tally in result.by_type.items())
    print_table([("type of defect", "flagged", "share", "interval"), *types])
    print()
    print_table([("row", "threshold", "escapes", "false rejects"), *result.threshold_table()])
    _list("missed, lowest score first", result.misses)
    _list("false alarms, highest score first", result.false_rejects)
    if result.failures:
        print("\nno verdict:", *(f"  {plain(failure)}" for failure in result.failures), sep="\n")
    print("", *result.remarks(), sep="\n")


def _list(heading: str, mistakes: Sequence[Mistake]) -> None:
    if mistakes:
        print(f"\n{heading}:")
    for mistake in mistakes[:LISTED]:
        reason = f"  ({mistake.verdict.reason})" if mistake.verdict.reason else ""
        print(f"  {mistake.verdict.score:10.4g}  {plain(mistake)}{reason}")
    if len(mistakes) > LISTED:
        print(f"  and {len(mistakes) - LISTED} more, which --json and --report list")
