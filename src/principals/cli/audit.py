"""`audit`."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from principals.cli.common import BAD_INPUT, Device, JsonPath, Seed, print_table
from principals.errors import PrincipalsError
from principals.support.options import parse_eps, show_eps

if TYPE_CHECKING:
    from principals.auditing import Audit

ATTACKS = (
    "fgsm, pgd, mi-fgsm, multadv, framing, transfer, knowledgeable-a, knowledgeable-b, pgd-normal, "
    "pgd-anomalous, pgd-latent, pgd-clean, pgd-oblivious, pgd-approximator, apgd, square or "
    "square-sweep. Repeat it for several. By default: apgd and square, with sanity checks."
)


def audit(
    detector: Annotated[
        str, Argument(metavar="MODEL", help="A model file, an ONNX file, or module:factory.")
    ],
    data: Annotated[
        list[str] | None,
        Argument(metavar="[DATA]...", help="A named set, or videos with --labels."),
    ] = None,
    normal: Annotated[list[str] | None, Option(help="Normal test data.")] = None,
    anomalous: Annotated[list[str] | None, Option(help="Anomalous test data.")] = None,
    labels: Annotated[Path | None, Option(help="A CSV: video, first_frame, last_frame.")] = None,
    eps: Annotated[str | None, Option(help="The attacker's budget; the model's own.")] = None,
    threshold: Annotated[
        float | None, Option(help="Scores above this are flags; the model's own.")
    ] = None,
    attack: Annotated[list[str] | None, Option(help=ATTACKS)] = None,
    json_path: JsonPath = None,
    report: Annotated[Path | None, Option(help="Write a page for people, as HTML.")] = None,
    save_adversarial: Annotated[Path | None, Option(help="A folder for attacked images.")] = None,
    steps: Annotated[int, Option(help="Of each gradient attack.")] = 50,
    restarts: Annotated[int, Option(help="Runs of Auto-PGD.")] = 2,
    queries: Annotated[int, Option(help="Square's full budget.")] = 1000,
    draws: Annotated[int | None, Option(help="EOT samples; 8 if the scorer is random.")] = None,
    limit: Annotated[int | None, Option(help="At most this many images of each label.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Measure a detector clean, under attack and by proof."""
    if bool(normal) != bool(anomalous) or bool(data) == bool(normal):
        raise PrincipalsError("give either DATA, or both --normal and --anomalous")
    budget = None if eps is None else parse_eps(eps)
    from principals import auditing
    from principals.support import storage

    inputs = [detector, labels, *(data or ()), *(normal or ()), *(anomalous or ())]
    storage.check_outputs({"audit record": json_path, "audit report": report}, inputs)
    result = auditing.audit(
        detector,
        data or normal,
        anomalous or None,
        eps=budget,
        threshold=threshold,
        attacks=attack,
        labels=labels,
        steps=steps,
        restarts=restarts,
        queries=queries,
        draws=draws,
        limit=limit,
        save_adversarial=save_adversarial,
        seed=seed,
        device=device,
    )
    result.settings["command"] = shlex.join(["principals", *sys.argv[1:]])
    _show(result)
    if json_path:
        storage.write_text(json_path, json.dumps(result.to_json(), indent=2) + "\n")
    if report:
        from principals.report import write_report

        write_report(result, report)
    if result.failures:
        raise typer.Exit(BAD_INPUT)


def _show(result: Audit) -> None:
    from principals.auditing.figures import KINDS

    count = int(result.anomalous.sum())
    threshold = "" if result.threshold is None else f"; threshold {result.threshold:.6g}"
    print(
        f"{len(result.items) - count} normal, {count} anomalous; eps {show_eps(result.eps)}", end=""
    )
    print(f"{threshold}\n")
    if summary := result.summary():
        print_table(
            (name, f"{t.flagged} of {t.of}", f"{t.share.value:.1%}", f"({t.share.percent()})")
            if t
            else (name, "no proof", "-", "-")
            for name, t in summary.items()
        )
        print()
    for title, table in result.tables().items():
        rows = [(name, *(row.get(kind, "-") for kind in KINDS)) for name, row in table.items()]
        print_table([(title, *KINDS), *rows])
        print()
    print_table([("attack", "AUROC"), *result.named_attacks()])
    print("", *result.remarks(), sep="\n")
