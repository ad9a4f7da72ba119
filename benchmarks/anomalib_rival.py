"""Times one of anomalib's models on an MVTec-AD folder. Run by speed.py, in anomalib's environment.

It drives the bare torch model, which spares anomalib the cost of its training framework.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from anomalib.models.image.padim.torch_model import PadimModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image
from sklearn.metrics import roc_auc_score


def batches(paths):
    x = torch.tensor(np.stack([Image.open(path).resize((256, 256)) for path in paths])) / 255
    x = (x - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return x.permute(0, 3, 1, 2).split(16)


@torch.no_grad()
def main(name, folder):
    if name == "Patchcore":
        model = PatchcoreModel(layers=["layer2", "layer3"], backbone="wide_resnet50_2")
    else:
        model = PadimModel(backbone="resnet18")
    start = time.perf_counter()
    for x in batches(sorted(folder.glob("train/good/*"))):
        model.train()(x)
    model.subsample_embedding(0.01) if name == "Patchcore" else model.fit()
    fit, paths, scoring = time.perf_counter() - start, sorted(folder.glob("test/*/*")), []
    test = batches(paths)
    for _ in range(3):
        start = time.perf_counter()
        scores = torch.cat([model.eval()(x).pred_score.flatten() for x in test])
        scoring.append(time.perf_counter() - start)
    auroc = roc_auc_score([path.parent.name != "good" for path in paths], scores)
    print(json.dumps({"fit": fit, "scoring": scoring[1:], "auroc": auroc}))


main(sys.argv[1], Path(sys.argv[2]))
