"""Runs one of anomalib's models on a folder in MVTec-AD's layout, in anomalib's own environment.

    python anomalib_rival.py patchcore|padim FOLDER OUT.npz

inspection.py calls this and reads the scores, heat maps and times that it saves. It drives the bare
torch model, which spares anomalib the cost of its training framework.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from anomalib.models.image.padim.torch_model import PadimModel
from anomalib.models.image.patchcore.torch_model import PatchcoreModel
from PIL import Image

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
FEW, BATCH = 5, 8


def read(path):
    """As anomalib's default pre-processor does."""
    x = torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255
    return (F.interpolate(x, (256, 256), mode="bilinear", antialias=True) - MEAN) / DEVIATION


def batches(paths):
    for first in range(0, len(paths), BATCH):
        yield torch.cat([read(path) for path in paths[first : first + BATCH]])


def fitted(name, paths, coreset):
    """The model, and the seconds that fitting it took."""
    if name == "patchcore":
        model = PatchcoreModel(layers=["layer2", "layer3"], backbone="wide_resnet50_2")
    else:
        model = PadimModel(backbone="resnet18")
    start = time.perf_counter()
    for x in batches(paths):
        model.train()(x)
    model.subsample_embedding(coreset) if name == "patchcore" else model.fit()
    return model.eval(), time.perf_counter() - start


@torch.no_grad()
def main(name, folder, out):
    torch.manual_seed(0)
    train, test = sorted(folder.glob("train/good/*")), sorted(folder.glob("test/*/*"))
    model, fit_seconds = fitted(name, train, coreset=0.01)
    # From five images, 1% would be 51 patches, so that model gets anomalib's default of 10%.
    few = fitted(name, train[:FEW], coreset=0.1)[0] if name == "patchcore" else None
    if few:  # it shares the backbone's work
        features = {}
        model.feature_extractor.register_forward_hook(lambda _, __, found: features.update(found))
        few.feature_extractor.forward = lambda _: features
    scores, heat, few_scores, seconds, start = [], [], [], 0.0, time.perf_counter()
    for x in batches(test):
        found = model(x)
        seconds += time.perf_counter() - start
        scores += found.pred_score.flatten().tolist()
        heat.append(found.anomaly_map[:, 0].half().numpy())
        few_scores += few(x).pred_score.flatten().tolist() if few else []
        start = time.perf_counter()
    np.savez(
        out,
        scores=scores,
        few_scores=few_scores,
        heat=np.concatenate(heat),
        fit_seconds=fit_seconds,
        score_seconds=seconds,
        threads=torch.get_num_threads(),
    )


main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
