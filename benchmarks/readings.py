"""Tries another reading of the decoder's last layer, or another seed: docs/paper-results.md.

    python benchmarks/readings.py mnist:4 none
    python benchmarks/readings.py mnist:5 principals --literal-output --seed 1

Each model follows the paper's whole recipe, on a GPU if there is one.
"""

import argparse
from dataclasses import replace

import pages
import records
import torch

from principals import metrics
from principals.attacks import AttackConfig, attack
from principals.bench.detectors import SIZE, paper_task
from principals.methods import Request, TrainingData
from principals.methods.autoencoder import AutoEncoding
from principals.support.runtime import pick_device, seeded


def measure(data, seed, **options):
    """Clean AUROC, and under PGD from the clean image and from a random start."""
    task = paper_task(data, device := pick_device())
    request = Request("ae", "whole", task.train.shape[1], SIZE, SIZE)
    spec = AutoEncoding.plan(request, preset="paper", **options)
    scorer = spec.fit(TrainingData(task.train, task.eps), seed)
    batches = [*zip(task.test.split(128), task.anomalous.split(128), strict=True)]
    scores = [torch.cat([scorer(x) for x, _ in batches])]
    with seeded(seed, device):
        for random_start in (False, True):
            config = replace(AttackConfig.paper(task.eps), random_start=random_start)
            scores.append(torch.cat([attack("pgd", scorer, *b, config).scores for b in batches]))
    return [metrics.auroc(task.anomalous.cpu(), found.cpu()) for found in scores]


def table():
    lines = [
        "AUROC with the paper preset.",
        "",
        "| Data | Defence | The decoder ends on | Seed | Clean | PGD | PGD from a random start |",
        "| --- | --- | --- | --: | --: | --: | --: |",
    ]
    for found in records.read("reading").values():
        output = "Batch norm and ReLU" if found["literal_output"] else "A sigmoid"
        cells = found["data"], found["defence"], output, found["seed"]
        figures = (f"{auroc:.3f}" for auroc in found["aurocs"])
        lines.append(f"| {' | '.join(map(str, [*cells, *figures]))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("defence")
    parser.add_argument("--literal-output", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    settings = vars(parser.parse_args())
    key = " ".join(map(str, settings.values()))
    records.put("reading", key, settings | {"aurocs": measure(**settings)})
    print(text := table())
    pages.put_table("paper-results", "Other readings", text)
    pages.write()
