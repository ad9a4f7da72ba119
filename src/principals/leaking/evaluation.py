"""A classifier under L2 attack: the supplement's measures, and a converged attack beside them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from principals.attacks.gradient import Objective, auto_pgd, pgd, value_and_gradient
from principals.attacks.threats import Ball, Box
from principals.data.discovery import Data
from principals.leaking.basis import Basis
from principals.leaking.classifier import Classifier, log_odds, own, rival
from principals.leaking.labelled import Labelled
from principals.leaking.measurement import IMAGES, Batches, leak_on
from principals.support.progress import track
from principals.support.runtime import device_of, seeded

RADII = (1, 2, 3)
MAX_RADIUS, BISECTIONS = 8.0, 9
ADAPTIVE_STEPS, ADAPTIVE_TARGETS = 50, 3


def _margin(net: Classifier, labels: Tensor, x: Tensor) -> Tensor:
    logits = net(x)
    return rival(logits, labels).amax(1) - own(logits, labels)


def _away(net: Classifier, labels: Tensor) -> Objective:
    """The loss for an untargeted attack. MMC's softmax is saturated, so it takes the margin."""
    if net.centres is not None:
        return partial(_margin, net, labels)
    return lambda x: log_odds(net(x), labels)


def _towards(net: Classifier, targets: Tensor) -> Objective:
    if net.centres is not None:
        return lambda x: own(net(x), targets)
    return lambda x: -log_odds(net(x), targets)


@torch.no_grad()
def _right(net: Classifier, x: Tensor, labels: Tensor) -> Tensor:
    return torch.eq(net(x).argmax(1), labels)


def accuracy(pairs: Batches, survives: Callable[[Tensor, Tensor], Tensor]) -> float:
    """The percentage of images for which `survives` holds."""
    return 100 * float(torch.cat([survives(x, labels) for x, labels in pairs]).float().mean())


def clean(net: Classifier, pairs: Batches) -> float:
    """Accuracy with no attack."""
    return accuracy(pairs, partial(_right, net))


def bim(net: Classifier, pairs: Batches, radius: float, steps: int, targeted: bool) -> float:
    """Accuracy under L2-BIM (section B), to a random wrong class or away from the right one."""
    size = 0.125 * (radius + 1) if steps <= 10 else 0.25

    def survives(x: Tensor, labels: Tensor) -> Tensor:
        wrong = (labels + torch.randint_like(labels, 1, net.design.classes)) % net.design.classes
        objective = _towards(net, wrong) if targeted else _away(net, labels)
        return _right(net, pgd(objective, Ball(x, radius), steps, size / radius), labels)

    return accuracy(pairs, survives)


def linf_pgd(net: Classifier, pairs: Batches, eps: float, steps: int = 10) -> float:
    """Accuracy under L-infinity PGD."""
    return accuracy(
        pairs, lambda x, y: _right(net, pgd(_away(net, y), Box.around(x, eps), steps), y)
    )


def adaptive(net: Classifier, pairs: Batches, radius: float) -> float:
    """Accuracy under Auto-PGD on the margin, then on the gap to each of the nearest classes."""

    def survives(x: Tensor, labels: Tensor) -> Tensor:
        alive = _right(net, x, labels)
        ranked = rival(net(x), labels).argsort(1, descending=True)
        for rank in range(-1, min(ADAPTIVE_TARGETS, net.design.classes - 1)):
            if not len(rows := alive.nonzero()[:, 0]):
                break
            y, target = labels[rows], ranked[rows, rank]
            objective = partial(_margin, net, y) if rank < 0 else partial(_gap, net, y, target)
            found = auto_pgd(objective, Ball(x[rows], radius), ADAPTIVE_STEPS)
            alive[rows] = _right(net, found, y)
        return alive

    return accuracy(pairs, survives)


def _gap(net: Classifier, labels: Tensor, targets: Tensor, x: Tensor) -> Tensor:
    logits = net(x)
    return own(logits, targets) - own(logits, labels)


def smallest_attack(net: Classifier, x: Tensor, labels: Tensor) -> Tensor:
    """The least L2 radius at which BIM changes each answer, by bisection; infinite if none does."""
    safe = torch.zeros(len(x), device=x.device)
    least = torch.full_like(safe, torch.inf)
    for halvings in range(1, BISECTIONS + 1):
        radius = safe + MAX_RADIUS / 2**halvings
        found = pgd(partial(_margin, net, labels), Ball(x, radius), 10, keep_best=True)
        holds = _right(net, found, labels)
        safe, least = torch.where(holds, radius, safe), torch.where(holds, least, radius)
    return least


def summary(net: Classifier, pairs: Batches, basis: Basis, dims: list[int]) -> dict[str, float]:
    """Err (%), Grad, alpha and Pert, as we read the supplement's Table 5."""
    norms, radii = [], []
    for x, labels in pairs:
        gradient = value_and_gradient(lambda x, y=labels: net.loss(net(x), y), x)[1]  # type: ignore[misc]
        norms.append(gradient.flatten(1).norm(dim=1))
        if (right := _right(net, x, labels)).any():
            radii.append(smallest_attack(net, x[right], labels[right]))
    searched = torch.cat(radii) if radii else torch.empty(0)
    found, leak = searched[searched.isfinite()], leak_on(net, pairs, basis, False)
    return {
        "Err": 100 - clean(net, pairs),
        "Grad": float(torch.cat(norms).mean()),
        **{f"alpha_{dim}": leak.alpha("gradients", dim) for dim in dims},
        **(
            {"Pert mean": float(found.mean()), "Pert median": float(found.median())}
            if len(found)
            else {}
        ),
        "Pert not found": len(searched) - len(found),
    }


def under_attack(net: Classifier, pairs: Batches) -> dict[str, float]:
    """Accuracy (%) in each column of the supplement's Table 4, and under the adaptive attack."""
    found = {"clean": clean(net, pairs)}
    for radius in track(RADII, "attacking", len(RADII)):
        for steps in (10, 50):
            for aim in ("untargeted", "targeted"):
                found[f"BIM{steps} {aim} {radius}"] = bim(
                    net, pairs, radius, steps, aim == "targeted"
                )
        found[f"adaptive {radius}"] = adaptive(net, pairs, radius)
    return found


def evaluate(
    net: Classifier, data: Data, basis: Basis, limit: int = IMAGES, seed: int = 0
) -> dict[str, float]:
    """Every measure, on up to `limit` test images."""
    device = device_of(net)
    pairs = Labelled.read(data, "test", basis.frontend, device, limit).batches()
    dims = sorted({net.history["course"]["dim"], len(basis.vectors)})
    with seeded(seed, device):
        return summary(net, pairs, basis.to(device), dims) | under_attack(net, pairs)
