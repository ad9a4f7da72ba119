"""`audit`."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from principals.cli.common import BAD_INPUT, Device, JsonPath, Seed, figure, print_table
from principals.errors import PrincipalsError
from principals.support.options import parse_eps, show_eps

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

    for path, kind in ((json_path, ".json"), (report, ".html")):
        if path:
            storage.check_output(path, kind, [detector, labels, *(data or ())])
    result = auditing.audit(
        detector,
        data or normal,
        anomalous or None,
        eps=budget,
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
    count = int(result.anomalous.sum())
    print(f"{len(result.items) - count} normal, {count} anomalous; eps {show_eps(result.eps)}\n")
    rows = [(name, *map(figure, found.values())) for name, found in result.measures().items()]
    print_table([("", "clean", "attacked", "certified"), *rows])
    print()
    print_table([("attack", "AUROC"), *((name, figure(a)) for name, a in result.named_attacks())])
    print()
    for line in result.remarks():
        print(line)
    if json_path:
        storage.write_text(json_path, json.dumps(result.to_json(), indent=2) + "\n")
    if report:
        from principals.report import write_report

        write_report(result, report)
    if result.failures:
        raise typer.Exit(BAD_INPUT)
