"""`leak basis`, `leak measure`, `leak train` and `leak evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from principals.cli.common import Data, Device, JsonPath, Seed, figure, output, print_table
from principals.support.options import parse_eps
from principals.support.text import plain

app = typer.Typer(
    help="Does a model look at what its data varies in?",
    no_args_is_help=True,
    rich_markup_mode=None,
)

BasisPath = Annotated[Path, Option("--basis", help="A file from `leak basis`.")]
Classes = Annotated[str, Argument(metavar="DATA", help="A ten-class set, or a folder of classes.")]
Limit = Annotated[int, Option(min=1, help="Test images, at most.")]
Picture = Annotated[Path | None, Option(help="A PNG to draw.")]


@app.command()
def basis(
    data: Data,
    path: Annotated[Path, output("The basis file to write.")],
    dim: Annotated[int, Option(help="Components to keep.")] = 800,
    size: Annotated[str | None, Option(help="HxW or N; the data's own, up to 112.")] = None,
    eigenvectors: Picture = None,
    reconstructions: Picture = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Find the principal components of a data set."""
    from principals import leaking
    from principals.report import figures, leak
    from principals.support import storage

    for picture in (eigenvectors, reconstructions):
        storage.check_outputs({"basis": path, "figure": picture}, data)
    found = leaking.fit_basis(data, dim, size, seed, device)
    found.save(path)
    print(f"wrote {plain(path)}: {len(found.vectors)} components of {found.images} images", end=" ")
    print(f"hold {found.captured:.2%} of their variance")
    if eigenvectors:
        figures.save(leak.eigenvectors(found), eigenvectors)
    if reconstructions:
        figures.save(leak.reconstructions(found, found.sample(data, 8)), reconstructions)


@app.command()
def measure(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model file, module:factory, or a Hugging Face name.")
    ],
    data: Data,
    basis: BasisPath,
    json_path: JsonPath = None,
    plot: Picture = None,
    limit: Limit = 1000,
    perturbations: Annotated[bool, Option(help="Also attack, at ten times the cost.")] = True,
    device: Device = "auto",
) -> None:
    """How much of a model's gradient lies along the principal components."""
    from principals import leaking
    from principals.report import figures, leak
    from principals.support import storage

    storage.check_outputs({"leak record": json_path, "figure": plot}, data)
    given = data[0] if len(data) == 1 else data
    found = leaking.measure(model, given, basis, limit, perturbations, device)
    series = found.alpha_series()
    most = len(found.beta["gradients"])
    dims = [dim for dim in (1, 10, 30, 100, 300, 1000, 3000) if dim < most] + [most]
    rows = [(name, *(figure(alpha[d - 1]) for d in dims)) for name, (_, alpha) in series.items()]
    print_table([("alpha at d =", *dims), *rows])
    print(f"\n{found.images} images; {found.dropped} dropped for having no gradient")
    if json_path:
        storage.write_text(json_path, json.dumps(found.to_json()) + "\n")
    if plot:
        figures.save(leak.curves(found), plot)


@app.command()
def train(
    data: Classes,
    path: Annotated[Path, output("The classifier file to write.")],
    basis: Annotated[Path | None, Option(help="From `leak basis`; otherwise found now.")] = None,
    network: Annotated[str, Option(help="small, resnet18, resnet50, wide or dense.")] = "small",
    loss: Annotated[str, Option(help="sce or mmc.")] = "sce",
    training: Annotated[
        str, Option(help="ordinary, pca, noise, spread-noise or poison.")
    ] = "ordinary",
    dim: Annotated[int, Option(help="Of the subspace, and of the alpha that is tracked.")] = 300,
    m: Annotated[float | None, Option(help="noise: components; spread-noise: strength.")] = None,
    eps: Annotated[str, Option(help="Train on L-infinity attacks of this size.")] = "0",
    epochs: int = 20,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Train a classifier, tracking alpha after each epoch."""
    budget = parse_eps(eps)
    from principals import leaking
    from principals.support import storage

    storage.check_output(path, "classifier")
    course = leaking.Course(network, loss, training, dim, m, budget, epochs=epochs, seed=seed)
    classifier = leaking.train(data, leaking.Basis.load(basis) if basis else None, course, device)
    classifier.save(path)
    print(f"wrote {plain(path)}: alpha_{dim} ended at {classifier.history['alpha'][-1]:.3f}")


@app.command()
def evaluate(
    classifier: Annotated[Path, Argument(metavar="MODEL", help="From `leak train`.")],
    data: Classes,
    basis: BasisPath,
    json_path: JsonPath = None,
    limit: Limit = 1000,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Err, Grad, alpha and Pert; accuracy under L2-BIM and under a converged attack."""
    from principals import leaking
    from principals.support import storage

    storage.check_outputs({"leak evaluation": json_path})
    net = leaking.Classifier.load(classifier, device)
    found = leaking.evaluate(net, data, leaking.Basis.load(basis), limit, seed)
    print_table((name, f"{value:.4g}") for name, value in found.items())
    if json_path:
        storage.write_text(json_path, json.dumps(found, indent=2) + "\n")
