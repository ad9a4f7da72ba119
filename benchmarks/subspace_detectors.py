"""Does training on projected images, which helps classifiers, also help a detector under attack?

Needs mnist and fashion-mnist. Uses the development classes, and prints the mean AUROC of each way.
"""

import numpy as np
import torch

import principals
from principals.data import named
from principals.data.discovery import find
from principals.data.reader import stills
from principals.leaking import fit_basis, subspace
from principals.methods import TrainingData
from principals.methods.autoencoder import AutoEncoding

TASKS, DIM, STEPS = ("mnist:2", "fashion-mnist:0"), 50, 300

print("| Defence | Training | Clean | PGD-10 |\n| --- | --- | --: | --: |")
for defence in ("none", "principals"):
    for training in ("ordinary", "pca", "noise"):
        found = []
        for task in TASKS:
            x, basis = (
                torch.cat(list(stills(find(task, "train"), torch.clone))),
                fit_basis(task, 60),
            )
            torch.manual_seed(0)
            if training != "ordinary":
                x = basis.project(x, DIM) if training == "pca" else subspace.noise(x, basis, DIM)
            shape = {"kind": "whole", "channels": 1, "size": (32, 32), "width": 16}
            spec = AutoEncoding(method="ae", defence=defence, steps=STEPS, **shape)
            x = principals.nn.Frontend(1, spec.size)(x)
            scorer = spec.fit(TrainingData(x, named.parse(task).eps))
            audit = principals.audit(scorer, task, attacks=["pgd"], steps=10, limit=200)
            found.append(audit.auroc.values()[:2])
        print(
            "| {} | {} | {:.3f} | {:.3f} |".format(defence, training, *np.mean(found, 0)),
            flush=True,
        )
