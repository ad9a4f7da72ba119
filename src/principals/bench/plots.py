"""The papers' figures, from finished cells."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from principals.bench.cells import Result
from principals.bench.classifiers import basis_of, summary_dims
from principals.bench.experiments import Entry, Experiment, Scope
from principals.leaking.labelled import class_sources
from principals.report import figures, leak

Results = dict[Entry, Result]
Means = dict[tuple[tuple[str, ...], str], float]


def draw(experiment: Experiment, scope: Scope, results: Results, means: Means) -> Figure | None:
    """None for a table, or if nothing has run."""
    match experiment.shown_as:
        case "eigenvectors" | "reconstructions":
            data = scope.sets(["cifar10"])[0]
            basis = basis_of(data, torch.device("cpu"))
            if experiment.shown_as == "eigenvectors":
                return leak.eigenvectors(basis)
            x = basis.sample(class_sources(data, "test"), 8)
            return leak.reconstructions(basis, x, summary_dims(data))
        case "sweep" if means:
            return _sweep(means, experiment.axis)
        case "bars" if means:
            return _bars(means)
        case "histograms" if results:
            return _histograms(results)
        case "pictures" if results:
            return _pictures(results)
        case "curves" if results:
            return _curves(results)
    return None


def _sweep(means: Means, axis: str) -> Figure:
    series = defaultdict[str, Any](lambda: ([], []))
    for (row, column), value in means.items():
        series[", ".join(row)][0].append(column)
        series[", ".join(row)][1].append(value)
    figure = figures.lines(series, axis, "AUROC", "o")
    figure.axes[0].tick_params("x", labelsize=7)
    return figure


def _bars(means: Means) -> Figure:
    figure, (plot,) = figures.panels(1, 1, 6, 1 + 0.25 * len(means))
    bars = plot.barh([", ".join(row) for row, _ in means], list(means.values()))
    plot.bar_label(bars, fmt="%.3g", padding=3)
    plot.set(xlabel=next(iter(means))[1])
    plot.invert_yaxis()
    return figure


def _histograms(results: Results) -> Figure:
    figure, axes = figures.panels(1, len(results), 2.7, 2.2)
    for plot, (entry, result) in zip(axes, results.items(), strict=True):
        scores = np.array(result["scores"], np.float32)
        figures.draw_histogram(plot, scores, np.array(result["anomalous"], bool), scores)
        plot.set(title=f"{entry.row[1]}, {entry.column}", xlabel="score")
    axes[0].legend(frameon=False, fontsize=8)
    return figure


def _pictures(results: Results) -> Figure:
    rows = {
        f"{entry.row[1]}, {entry.column}\n{part}": [
            Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) for png in result[part]
        ]
        for entry, result in results.items()
        for part in ("inputs", "reconstructions")
        if part in result
    }
    return figures.contact_sheet(rows)


def _curves(results: Results) -> Figure:
    """A panel for each data set and each of alpha, beta and epochs."""
    panels = defaultdict[tuple[str, str], dict[str, Any]](dict)
    for entry, result in results.items():
        kind, _, of = entry.field.partition(" ")
        values = result[entry.field]
        x = np.arange(len(values)) + 1 if kind == "epochs" else result["d"]
        panels[entry.row[0], kind][f"{entry.row[1]}: {of or 'gradients'}"] = (x, values)
    figure, axes = figures.panels(1, len(panels), 4.6, 3.4)
    for plot, ((data, kind), series) in zip(axes, panels.items(), strict=True):
        figures.draw_lines(plot, series, *(("epoch", "alpha") if kind == "epochs" else ("d", kind)))
        plot.set_title(Path(data).name, parse_math=False)
        if kind == "beta":
            plot.set(xscale="log", yscale="log")
    return figure
