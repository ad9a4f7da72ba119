"""`fit` and `demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from principals.cli.common import (
    BAD_INPUT,
    SUSPECTS,
    Data,
    Device,
    Fps,
    KeepSuspects,
    Seed,
    figure,
    output,
    print_findings,
    print_table,
)
from principals.support.options import parse_eps, show_eps
from principals.support.text import plain

METHODS = (
    "paired (default for stills larger than 40x40), pretrained, or certified (default for other "
    "data). The paper's: principals, ae, vae, aae, alocc, gpnd, arae, puzzle-ae or vq-vae."
)
BACKBONE = "A DINOv2 or ResNet, as a hub name or a folder; facebook/dinov2-small."
TOLERANCE = "Line variation to allow. 1 is a shift of 3% and a change in light of 10%; 0 is none."
OUTLIERS = "Known defects, or unrelated images. NAME_mask.png marks the defect in NAME."
DEFENCES = "none, pgd-at, fd, sat, rotnet-at, soap, apae, principals, vector-pca or vector-pca-fd."


def _rare(text: str) -> Any:
    return Option(help=text, rich_help_panel="Less often needed")


def _paper(text: str) -> Any:
    return Option(help=text, rich_help_panel="For the paper's auto-encoders")


def fit(
    data: Data,
    model_path: Annotated[Path, output("The model file to write.")],
    false_alarms: Annotated[float, Option(help="The share of good images to flag.")] = 0.01,
    tolerance: Annotated[float, Option(help=TOLERANCE)] = 1.0,
    size: Annotated[str | None, Option(help="Working size: HxW, or about N by N pixels.")] = None,
    ignore: Annotated[Path | None, Option(help="A mask, white where pixels do not count.")] = None,
    outliers: Annotated[list[str] | None, Option(help=OUTLIERS)] = None,
    keep_suspects: KeepSuspects = False,
    method: Annotated[str | None, Option(help=METHODS)] = None,
    eps: Annotated[str | None, Option(help="The attacker's budget; 2/255 for your files.")] = None,
    fps: Fps = None,
    seed: Seed = 0,
    device: Device = "auto",
    backbone: Annotated[str | None, _rare(BACKBONE)] = None,
    kind: Annotated[str | None, _rare("whole, local or video; chosen from the data.")] = None,
    bit_depth: Annotated[int | None, _rare("Bits in use in 16-bit files.")] = None,
    steps: Annotated[int | None, _rare("Training steps, in place of the recipe's.")] = None,
    defence: Annotated[str | None, _paper(DEFENCES)] = None,
    preset: Annotated[str | None, _paper("quick (default), fair or paper.")] = None,
    adversarial: Annotated[bool | None, _paper("Whether a defence trains on attacks; yes.")] = None,
    k_v: Annotated[int | None, _paper("PrincipaLS: components of Vector-PCA; 1.")] = None,
    k_s: Annotated[int | None, _paper("PrincipaLS: components of Spatial-PCA; 8.")] = None,
    codebook: Annotated[int | None, _paper("VQ-VAE: entries in the codebook; 8.")] = None,
) -> None:
    """Learn what is normal from good images or video.

    For example: principals fit good/ -o line.safetensors
    """
    budget = None if eps is None else parse_eps(eps)
    from principals import fitting
    from principals.support import storage

    storage.check_output(model_path, "model", data)
    model = fitting.fit(
        data,
        method=method,
        backbone=backbone,
        defence=defence,
        tolerance=tolerance,
        keep_suspects=keep_suspects,
        eps=budget,
        size=size,
        false_alarms=false_alarms,
        preset=preset,
        seed=seed,
        device=device,
        kind=kind,
        ignore=ignore,
        outliers=outliers or None,
        fps=fps,
        bit_depth=bit_depth,
        steps=steps,
        adversarial=adversarial,
        k_v=k_v,
        k_s=k_s,
        codebook=codebook,
    )
    model.save(model_path)
    print(f"wrote {plain(model_path)}: {model.spec.title}, kind {model.spec.kind}")
    print(*model.calibration.sentences(), sep="\n")
    print(f"self-check: {model.self_check}")
    print_findings(SUSPECTS, model.suspects)
    print_findings(
        "least normal of the good pictures; check that they really are good", model.least_normal
    )
    if model.skipped:
        raise typer.Exit(BAD_INPUT)


def demo(
    picture: Annotated[Path | None, Option(help="Also draw the result, as a PNG.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Fit three detectors on real digits, attack them, and compare."""
    from principals import demo
    from principals.support import storage

    if picture:
        storage.check_output(picture, "figure")
    audits = demo.run(seed, device)
    print(f"AUROC: digit {demo.DIGIT} is normal, and an attacker may change pixels by", end=" ")
    print(f"{show_eps(demo.EPS)}\n")
    rows = [(name, *map(figure, audit.auroc.values())) for name, audit in audits.items()]
    print_table([("", "clean", "attacked", "certified"), *rows])
    print("\n1 is perfect and 0.5 is chance. No attack can push AUROC below the certified figure.")
    if picture:
        demo.draw(audits, picture)
