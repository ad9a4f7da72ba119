"""Each table and figure, as a list of entries: where a number goes, and what produces it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from principals.bench.cells import Cell, ClassifierCell, DetectorCell, HubCell, Measure
from principals.bench.classifiers import summary_dims
from principals.data import named
from principals.data.classes import CLASS_SETS
from principals.leaking import Course
from principals.methods.autoencoder.settings import PRESETS

DEFENCES = ("none", "pgd-at", "fd", "sat", "rotnet-at", "soap", "apae", "principals")
CORE = ("none", "pgd-at", "principals")
WITH_FD = ("none", "pgd-at", "fd", "principals")
DETECTORS = ("ae", "vae", "aae", "alocc", "gpnd", "arae", "puzzle-ae")
ATTACKS = ("clean", "fgsm", "pgd", "mi-fgsm", "multadv", "framing", "transfer")
ALL_SETS = (*CLASS_SETS, "mvtec", "shanghaitech")
PRETRAINED = ("microsoft/resnet-50", "google/vit-base-patch16-224")
# What `Scope.defences` may name.
ROW_NAMES = (*DEFENCES, "vector-pca", "vector-pca-fd", "certified", "SCE", "SCE-AT", *PRETRAINED)
SHORT_COURSE = Course("small", epochs=10, attack_steps=2)
PAPER_COURSE = Course("resnet18", epochs=200, attack_steps=10)
CLEAN, PGD = Measure("clean"), Measure("pgd")


@dataclass(frozen=True)
class Entry:
    """One number. Entries with the same row and column, such as a set's classes, are averaged."""

    row: tuple[str, ...]
    column: str
    cell: Cell
    measure: Measure
    field: str = "auroc"


@dataclass(frozen=True)
class Scope:
    """How much of each experiment to run. What is left empty follows the paper."""

    preset: str = "fair"
    data: Sequence[str] = ()
    classes: Sequence[str] = ()
    defences: Sequence[str] = ()  # `certified` counts as one
    steps: int | None = None  # of each detector
    epochs: int | None = None  # of each classifier
    images: int = 200  # test images for the costly measures
    seed: int = 0

    def sets(self, usual: Sequence[str]) -> Sequence[str]:
        """The data sets to use."""
        return self.data or usual

    def tasks(self, data: str) -> list[str]:
        """One for each normal class of a set."""
        known = named.parse(data)
        if data in CLASS_SETS:
            return [f"{data}:{normal}" for normal in self.classes or range(10)]
        if data == "mvtec" and isinstance(known, named.MVTec):
            return [f"mvtec:{folder.name}" for folder in known.folders]
        return [data]

    def cells(
        self, usual: Sequence[str], defences: Sequence[str], method: str = "ae"
    ) -> Iterator[tuple[str, DetectorCell]]:
        """Each set's name, with a cell for each of its classes and each defence."""
        chosen = [name for name in defences if not self.defences or name in self.defences]
        for data, defence in product(self.sets(usual), chosen):
            for task in self.tasks(data):
                if defence == "certified":
                    yield data, DetectorCell(task, "certified", steps=self.steps, seed=self.seed)
                else:
                    yield (
                        data,
                        DetectorCell(task, method, defence, self.preset, self.steps, self.seed),
                    )

    @property
    def short(self) -> bool:
        """Whether the preset cuts the papers' experiments down."""
        return PRESETS[self.preset].short

    def affordable(self, entry: Entry) -> Entry:
        """SOAP makes twenty passes for each score, so the short presets attack it on a sample."""
        cell, measure = entry.cell, entry.measure
        is_soap = isinstance(cell, DetectorCell) and cell.defence == "soap"
        if is_soap and self.short and measure.name in ATTACKS[1:]:
            return replace(entry, measure=replace(measure, images=self.images))
        return entry

    def classifier(self, data: str, **settings: Any) -> Cell:
        """A classifier's cell."""
        usual = SHORT_COURSE if self.short else PAPER_COURSE
        course = replace(
            usual, dim=summary_dims(data)[0], epochs=self.epochs or usual.epochs, seed=self.seed
        )
        return ClassifierCell(data, replace(course, **settings))


def _label(cell: DetectorCell) -> str:
    return "certified detector" if cell.method == "certified" else cell.variant


def _grid(
    scope: Scope,
    sets: Sequence[str],
    defences: Sequence[str],
    columns: dict[str, Measure],
    field: str = "auroc",
) -> Iterator[Entry]:
    """A row for each set and defence, and a column for each measure."""
    for (data, cell), (column, measure) in product(scope.cells(sets, defences), columns.items()):
        yield Entry((data, _label(cell)), column, cell, measure, field)


def _named(*names: str) -> dict[str, Measure]:
    return {name: Measure(name) for name in names}


def table1(scope: Scope) -> Iterator[Entry]:
    yield from _grid(scope, ALL_SETS, (*DEFENCES, "certified"), _named(*ATTACKS))
    yield from _grid(scope, ALL_SETS, ["certified"], {"proven": Measure("certified")})


def table2(scope: Scope) -> Iterator[Entry]:
    for method in DETECTORS:
        for data, cell in scope.cells(CLASS_SETS, DEFENCES, method):
            for measure in (CLEAN, PGD) if cell.defence == "none" else (PGD,):
                yield Entry((data, f"{cell.variant}, {measure.name}"), method, cell, measure)


def table3(scope: Scope) -> Iterator[Entry]:
    for data, cell in scope.cells(CLASS_SETS, [name for name in DEFENCES if name != "pgd-at"]):
        for measure in _named("clean", "transfer").values():
            yield Entry((data, cell.natural().variant), measure.name, cell.natural(), measure)


def table4(scope: Scope) -> Iterator[Entry]:
    one = replace(scope, classes=scope.classes[:1] or ["0"])
    return _grid(
        one, ["cifar10"], (*DEFENCES, "certified"), {"images/s": Measure("speed")}, "speed"
    )


def table5(scope: Scope) -> Iterator[Entry]:
    variants = ("pgd-at", "vector-pca", "vector-pca-fd", "principals")
    return _grid(scope, CLASS_SETS, variants, _named("pgd"))


def table6(scope: Scope) -> Iterator[Entry]:
    yield from _grid(scope, ["mnist"], ("pgd-at", "vector-pca"), _named("clean", "pgd"))
    for k_v, k_s in ((1, 8), (4, 8), (16, 8), (64, 8), (1, 1), (1, 4), (1, 12)):
        for (data, usual), measure in product(scope.cells(["mnist"], ["principals"]), (CLEAN, PGD)):
            cell = replace(usual, k_v=k_v, k_s=k_s)
            yield Entry((data, cell.variant), measure.name, cell, measure)


def table7(scope: Scope) -> Iterator[Entry]:
    variants = _named("pgd", "pgd-normal", "pgd-latent", "pgd-clean", "pgd-anomalous")
    return _grid(scope, CLASS_SETS, WITH_FD, variants)


def table8(scope: Scope) -> Iterator[Entry]:
    robust: dict[str, Any] = {"eps": 8 / 255}
    rows = {"none": {}, "pgd-at": robust, "fd": robust | {"layer": "fd"}}
    for k_v in (1, 8, 64):
        rows[f"principals k_v={k_v}"] = robust | {"layer": "principals", "k_v": k_v}
    for data, name, field in product(scope.sets(["cifar10"]), rows, ("clean", "pgd")):
        yield Entry(
            (data, name), field, scope.classifier(data, **rows[name]), Measure("linf"), field
        )


def table9(scope: Scope) -> Iterator[Entry]:
    both = replace(scope, classes=["0,2"])
    return _grid(both, ["mnist"], (*WITH_FD, "certified"), _named("clean", "pgd"))


def table10(scope: Scope) -> Iterator[Entry]:
    defences = ("pgd-at", "fd", "sat", "rotnet-at", "principals", "certified")
    return _grid(scope, ["mnist"], defences, _named("clean", "pgd"), "fpr95")


def table11(scope: Scope) -> Iterator[Entry]:
    columns = _named("clean", "pgd-approximator", "pgd")
    columns["square"] = Measure("square", images=scope.images)
    for method, defence in (("vq-vae", "none"), ("ae", "principals")):
        for (data, cell), name in product(scope.cells(CLASS_SETS, [defence], method), columns):
            yield Entry(
                (data, "vq-vae" if defence == "none" else defence), name, cell, columns[name]
            )


def by_class(method: str, sets: Sequence[str], scope: Scope) -> Iterator[Entry]:
    for data, cell in scope.cells(sets, WITH_FD, method):
        for measure in (CLEAN, PGD) if cell.defence == "none" else (PGD,):
            row = (data, f"{cell.variant}, {measure.name}")
            yield Entry(row, cell.data.partition(":")[2] or data, cell, measure)


def figure3(scope: Scope) -> Iterator[Entry]:
    for kind, weight in product("ab", (-100, -10, -1, -0.1, -0.01, 0, 0.01, 0.1, 1, 10, 100)):
        measure = Measure(f"knowledgeable-{kind}", weight=weight)
        for data, cell in scope.cells(["mnist"], ["principals"]):
            yield Entry((data, measure.name), f"{weight:g}", cell, measure)


def figure4(scope: Scope) -> Iterator[Entry]:
    columns = {str(steps): Measure("pgd", steps) for steps in (1, 2, 5, 10, 20, 50)}
    return _grid(scope, ["mnist"], (*CORE, "certified"), columns)


def figure5(scope: Scope) -> Iterator[Entry]:
    columns = {str(eps): Measure("pgd", eps=eps / 255) for eps in (0, 5, 15, 25, 35, 51, 76, 255)}
    return _grid(scope, ["mnist"], (*CORE, "certified"), columns)


def figure6(scope: Scope) -> Iterator[Entry]:
    defences = ("none", "pgd-at", "fd", "sat", "rotnet-at", "principals")
    return _grid(scope, CLASS_SETS, defences, {"L2 distance": Measure("pgd+latent")}, "latent")


def figure7(scope: Scope) -> Iterator[Entry]:
    zero, images = replace(scope, classes=["0"]), 2 * scope.images
    for defences, name in ((["none"], "clean"), (CORE, "pgd")):
        yield from _grid(
            zero, ["mnist"], defences, {name: Measure(f"{name}+scores", images=images)}
        )


def figure8(scope: Scope) -> Iterator[Entry]:
    columns = {
        "PGD 76/255": Measure("pgd+pictures", eps=76 / 255, images=8),
        "Framing 255/255": Measure("framing+pictures", eps=1.0, images=8),
    }
    return _grid(replace(scope, classes=["2"]), ["mnist"], ("none", "principals"), columns)


def figure9(scope: Scope) -> Iterator[Entry]:
    columns = {"PGD": Measure("pgd+pictures", images=12)}
    return _grid(replace(scope, classes=["0,2"]), ["mnist"], ("none", "principals"), columns)


def headline(scope: Scope) -> Iterator[Entry]:
    columns = _named("clean")
    for name, where in (("pgd+stored", "stored"), ("pgd", "32x32")):
        columns[f"PGD-5, {where}"] = Measure(name, images=scope.images)
        columns[f"PGD-50, {where}"] = Measure(name, 50, random_start=True, images=scope.images)
    return _grid(scope, CLASS_SETS[:2], CORE, columns)


def audits(scope: Scope) -> Iterator[Entry]:
    sets, defences = CLASS_SETS, (*DEFENCES, "certified")
    for name in ("clean", "pgd"):
        yield from _grid(scope, sets, defences, {name: Measure(name, images=scope.images)})
    oblivious = {"oblivious pgd": Measure("pgd-oblivious", images=scope.images)}
    yield from _grid(scope, sets, ("soap", "apae"), oblivious)
    audit = Measure("audit", images=scope.images)
    for field in ("apgd", "square", "attacked", "masked"):
        yield from _grid(scope, sets, defences, {field: audit}, field)
    yield from _grid(scope, sets, ["certified"], {"proven": audit}, "certified")


def leak_table4(scope: Scope) -> Iterator[Entry]:
    rows: dict[str, dict[str, Any]] = {
        "SCE": {},
        "MMC": {"loss": "mmc"},
        "MMC-P-500": {"loss": "mmc", "training": "pca", "dim": 500},
        "MMC-P-300": {"loss": "mmc", "training": "pca", "dim": 300},
        "SCE-AT": {"eps": 8 / 255},
        "MMC-AT": {"loss": "mmc", "eps": 8 / 255},
    }
    attacks = [f"BIM{n} {aim}" for aim in ("untargeted", "targeted") for n in (10, 50)]
    fields = ["clean", *(f"{name} {radius}" for name in (*attacks, "adaptive") for radius in "123")]
    measure = Measure("attacks", images=scope.images)
    for data, field, name in product(scope.sets(["cifar10"]), fields, rows):
        yield Entry((data, field), name, scope.classifier(data, **rows[name]), measure, field)


def leak_table5(scope: Scope) -> Iterator[Entry]:
    for data in scope.sets(["cifar10"]):
        dims = summary_dims(data)
        rows = {"ordinary": scope.classifier(data)}
        for dim, training in product((dims[2], dims[0]), ("pca", "noise", "spread-noise")):
            rows[f"{training} {dim}"] = scope.classifier(data, training=training, dim=dim)
        fields = ("Err", "Grad", *(f"alpha_{dim}" for dim in dims), "Pert mean", "Pert median")
        for name, field in product(rows, fields):
            yield Entry(
                (data, name), field, rows[name], Measure("summary", images=scope.images), field
            )


def _curves(scope: Scope, data: str, name: str, cell: Cell, *fields: str) -> Iterator[Entry]:
    for field in fields:
        yield Entry((data, name), field, cell, Measure("curves", images=scope.images), field)


def leak_figure5(scope: Scope) -> Iterator[Entry]:
    names = ("images", "gradients", "perturbations", "random direction")
    for data in scope.sets(["cifar10"]):
        fields = (*(f"alpha {name}" for name in names), "epochs")
        yield from _curves(scope, data, "ordinary", scope.classifier(data), *fields)


def leak_figure6(scope: Scope) -> Iterator[Entry]:
    networks = ("small",) if scope.short else ("wide", "dense")
    for data, network in product(scope.sets(["cifar10"]), networks):
        poisoned = scope.classifier(
            data, network=network, training="poison", dim=summary_dims(data)[2]
        )
        for name, cell in (
            ("ordinary", scope.classifier(data, network=network)),
            ("poison", poisoned),
        ):
            yield from _curves(scope, data, f"{network}, {name}", cell, "alpha gradients")


def leak_figure9(scope: Scope) -> Iterator[Entry]:
    for data in scope.sets(["cifar10"]):
        rows = {"SCE": scope.classifier(data), "SCE-AT": scope.classifier(data, eps=8 / 255)}
        rows |= {name: HubCell(data, name) for name in PRETRAINED}
        for name, cell in rows.items():
            if not scope.defences or name in scope.defences:
                yield from _curves(scope, data, name, cell, "beta gradients")


@dataclass(frozen=True)
class Experiment:
    """What to measure, and how `output` should show it."""

    title: str
    entries: Callable[[Scope], Iterator[Entry]]
    shown_as: str = "table"
    axis: str = ""  # of a sweep

    @property
    def has_cells(self) -> bool:
        """Two figures show only the data."""
        return self.entries is not _nothing


def _nothing(scope: Scope) -> Iterator[Entry]:
    return iter(())


EXPERIMENTS = {
    "table1": Experiment("AUROC of each defence under each attack", table1),
    "table2": Experiment("AUROC of each detector under PGD", table2),
    "table3": Experiment("AUROC after natural training", table3),
    "table4": Experiment("Scoring speed", table4),
    "table5": Experiment("AUROC of PrincipaLS's ablations under PGD", table5),
    "table6": Experiment("AUROC against k_V and k_S", table6),
    "table7": Experiment("AUROC under the variants of PGD", table7),
    "table8": Experiment("Accuracy (%) of classifiers with the layer inside", table8),
    "table9": Experiment("AUROC with digits 0 and 2 normal", table9),
    "table10": Experiment("FPR at 95% TPR, with normal as the positive class", table10),
    "table11": Experiment("AUROC of VQ-VAE and PrincipaLS", table11),
    "table12": Experiment("AUROC on each MVTec-AD category", partial(by_class, "ae", ["mvtec"])),
    **{
        f"table{13 + at}": Experiment(
            f"AUROC of {name} by class", partial(by_class, name, CLASS_SETS)
        )
        for at, name in enumerate(DETECTORS[:6])
    },
    "figure3": Experiment("AUROC under the knowledgeable attacks", figure3, "sweep", "lambda"),
    "figure4": Experiment("AUROC against PGD's steps", figure4, "sweep", "steps"),
    "figure5": Experiment("AUROC against eps", figure5, "sweep", "eps, in grey levels"),
    "figure6": Experiment("How far PGD moves the latent", figure6, "bars"),
    "figure7": Experiment("Scores with digit 0 normal", figure7, "histograms"),
    "figure8": Experiment("Reconstructions with digit 2 normal", figure8, "pictures"),
    "figure9": Experiment("Reconstructions with digits 0 and 2 normal", figure9, "pictures"),
    "headline": Experiment("AUROC under short and long PGD", headline),
    "audit": Experiment("AUROC of each defence under the default audit", audits),
    "leak-table4": Experiment("Accuracy (%) under L2 attacks", leak_table4),
    "leak-table5": Experiment("Leaking and robustness after subspace training", leak_table5),
    "leak-figure5": Experiment("Alpha against d, and against epochs", leak_figure5, "curves"),
    "leak-figure6": Experiment("Alpha after poisoning", leak_figure6, "curves"),
    "leak-figure7": Experiment("The first hundred eigenvectors", _nothing, "eigenvectors"),
    "leak-figure8": Experiment("Projections onto fewer components", _nothing, "reconstructions"),
    "leak-figure9": Experiment("Beta against d", leak_figure9, "curves"),
}
