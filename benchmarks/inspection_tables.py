"""Turns the records of inspection.py into the tables of docs/inspection-results.md."""

from collections import defaultdict
from statistics import fmean

import pages
import records

PAGE = "inspection-results"


def three(value):
    return f"{value:.3f}"


def percent(value):
    return f"{value:.0%}"


def tenths(value):
    return f"{value:.1f}"


class Tables:
    """Each table has a column for each set, and then their mean and the worst."""

    def __init__(self, sets):
        self.sets, self.runs = sets, defaultdict(dict)
        for key, record in records.read("inspection").items():
            name, folder, seed = key.split("/")
            self.runs[name, int(seed)][folder] = record

    def values(self, name, path, seed=0):
        """One for each set; None where it was not run, or does not apply."""
        found = [self.runs[name, seed].get(folder) for folder in self.sets]
        for step in path.split("."):
            found = [value and value.get(step) for value in found]
        return found

    def row(self, label, name, path, show=three, worst=min, seed=0):
        values = self.values(name, path, seed)
        if not (given := [value for value in values if value is not None]):
            return [label, *["not run"] * (len(values) + 2)]
        cells = ["-" if value is None else show(value) for value in values]
        return [label, show(fmean(given)), show(worst(given)), *cells]

    def ratio(self, label, above, below, path):
        """The mean is the ratio of the totals of time."""
        top, bottom = self.values(above, path), self.values(below, path)
        if None in top + bottom:
            return [label, *["not run"] * (len(top) + 2)]
        ratios = [a / b for a, b in zip(top, bottom, strict=True)]
        if path == "per_second":
            top, bottom = [1 / value for value in bottom], [1 / value for value in top]
        return [label, *(f"{r:.1f}x" for r in (sum(top) / sum(bottom), min(ratios), *ratios))]

    def alarms(self, seed):
        """Good test pictures that were flagged, beside the rates that `fit` stated."""
        counts, totals = (self.values("paired", path, seed) for path in ("false_alarms", "good"))
        if None in counts:
            return []
        shares = [count / total for count, total in zip(counts, totals, strict=True)]
        cells = [f"{count} of {total}" for count, total in zip(counts, totals, strict=True)]
        fine = "{:.1%}".format
        return [
            [f"Seed {seed}: flagged", fine(fmean(shares)), fine(max(shares)), *cells],
            self.row("Stated rate", "paired", "rate", fine, max, seed),
            self.row("Its 95% bound", "paired", "rate_95", fine, max, seed),
        ]

    def put(self, heading, *rows):
        head = [["", "Mean", "Worst", *self.sets], ["---", *["--:"] * (len(self.sets) + 2)]]
        text = "\n".join(f"| {' | '.join(row)} |" for row in (*head, *rows))
        pages.put_table(PAGE, heading, text)


def write(sets):
    t = Tables(sets)
    seeds = sorted(seed for name, seed in t.runs if name == "paired")
    tools = {
        "`paired` (default)": "paired",
        "`pretrained`": "pretrained",
        "Fast setting": "fast",
        "`certified`": "certified",
        "PatchCore": "patchcore",
        "PaDiM": "padim",
    }
    t.put(
        "1. Clean AUROC",
        *(t.row(label, name, "auroc") for label, name in tools.items()),
        *(t.row(f"`paired`, seed {seed}", "paired", "auroc", seed=seed) for seed in seeds[1:]),
        t.row("`paired`, from 5 pictures", "five", "auroc"),
        t.row("PatchCore, from the same 5", "patchcore", "five_auroc"),
    )
    t.put(
        "2. Defects flagged, and proofs",
        *(
            t.row(f"`paired`, seed {seed}{label}", "paired", path, percent, seed=seed)
            for path, label in (("detected", ""), ("provable", ", provably"))
            for seed in seeds
        ),
        t.row("Fast setting", "fast", "detected", percent),
        t.row("`certified`", "certified", "detected", percent),
        t.row("`certified`, provably", "certified", "provable", percent),
        t.row("`certified`, certified AUROC", "certified", "certified_auroc"),
    )
    t.put("3. False alarms of the default", *(row for seed in seeds for row in t.alarms(seed)))
    t.put(
        "4. Where the defect is",
        t.row("Pixel AUROC, `paired`", "paired", "pixel_auroc"),
        t.row("Pixel AUROC, PatchCore", "patchcore", "pixel_auroc"),
        t.row("AUPRO, `paired`", "paired", "aupro"),
        t.row("AUPRO, PatchCore", "patchcore", "aupro"),
        t.row("Strongest region is on the defect", "paired", "hits", percent),
        t.row("Median IoU of regions and mask", "paired", "iou", "{:.2f}".format),
    )
    t.put(
        "5. Scoring, in pictures a second",
        *(t.row(label, name, "per_second", tenths) for label, name in tools.items()),
        t.ratio("`paired` over PatchCore", "paired", "patchcore", "per_second"),
        t.ratio("Fast setting over PatchCore", "fast", "patchcore", "per_second"),
        t.ratio("Fast setting over PaDiM", "fast", "padim", "per_second"),
    )
    t.put(
        "6. Fitting, in seconds",
        *(t.row(label, n, "fit_seconds", "{:.0f}".format, max) for label, n in tools.items()),
        t.ratio("PatchCore over `paired`", "patchcore", "paired", "fit_seconds"),
        t.ratio("PatchCore over `pretrained`", "patchcore", "pretrained", "fit_seconds"),
    )
    passing = {"none": "Unchanged", "shifted": "Shifted by 3%"}
    passing |= {"dimmer": "10% dimmer", "brighter": "10% brighter"}
    faults = ("black", "blurred", "inverted", "half lit", "foreign")
    t.put(
        "7. Good pictures that the default flags after a change",
        *(t.row(label, "paired", f"varied.{key}", percent, max) for key, label in passing.items()),
        *(t.row(key.capitalize(), "paired", f"varied.{key}", percent) for key in faults),
    )
    t.put(
        "8. Defects in the good folder",
        t.row("Defects flagged, clean folder", "pretrained", "as_dirty.detected", percent),
        t.row("With up to 10% defects in it", "dirty", "detected", percent),
    )
    t.put(
        "9. Ten known defects",
        t.row("Certified AUROC, with none", "certified", "as_known.certified_auroc"),
        t.row("With ten", "known", "certified_auroc"),
        t.row("Provably flagged, with none", "certified", "as_known.provable", percent),
        t.row("With ten", "known", "provable", percent),
    )
    pages.write()
