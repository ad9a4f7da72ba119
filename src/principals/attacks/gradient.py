"""Optimisers that follow an objective's gradient. They only propose images."""

from collections.abc import Callable

import torch
from torch import Tensor

from principals.attacks.threats import Threat, per_image
from principals.errors import PrincipalsError

Objective = Callable[[Tensor], Tensor]  # images to one value each, to be maximised


def value_and_gradient(objective: Objective, x: Tensor, draws: int = 1) -> tuple[Tensor, Tensor]:
    """Both, averaged over `draws` calls (EOT). A blocked or undefined gradient counts as zero."""
    if torch.is_inference_mode_enabled():  # it would silently block every gradient
        raise PrincipalsError("this needs gradients: use torch.no_grad(), not inference_mode()")
    x = x.detach().requires_grad_()
    values, gradients = [], []
    for _ in range(draws):
        with torch.enable_grad():
            value = objective(x)
            total = value.sum()
        found = _gradient(total, x) if total.requires_grad else None
        values.append(value.detach())
        gradients.append(torch.zeros_like(x) if found is None else found.nan_to_num())
    if draws == 1:
        return values[0], gradients[0]
    return torch.stack(values).mean(0), torch.stack(gradients).mean(0)


def _gradient(total: Tensor, x: Tensor) -> Tensor | None:
    try:
        return torch.autograd.grad(total, x, allow_unused=True)[0]
    except RuntimeError as error:
        raise PrincipalsError(
            f"the gradient failed on a batch of shape {tuple(x.shape)}: {error}"
        ) from error


class Best:
    """Each image's best point so far."""

    def __init__(self, x: Tensor, value: Tensor) -> None:
        self.x, self.value = x, value

    def offer(self, x: Tensor, value: Tensor) -> Tensor:
        """Keep the points that improve, and say which did."""
        better = value > self.value
        self.x = torch.where(per_image(better), x, self.x)
        self.value = torch.where(better, value, self.value)
        return better


def pgd(
    objective: Objective,
    threat: Threat,
    steps: int,
    share: float | None = None,
    random_start: bool = False,
    momentum: float = 0.0,
    keep_best: bool = False,
    draws: int = 1,
) -> Tensor:
    """Projected gradient ascent (equation 1), in steps of `share` of the budget: 2.5 / steps.

    One step is FGSM, `momentum=1` is MI-FGSM (equations 18 and 19), and on a `Ball` it is L2-BIM.
    """
    x = threat.random() if random_start else threat.origin
    best = Best(x, torch.full((len(x),), -torch.inf, device=x.device))
    velocity: Tensor | float = 0.0
    for _ in range(steps):
        value, gradient = value_and_gradient(objective, x, draws)
        if keep_best:
            best.offer(x, value)
        if momentum:
            length = gradient.abs().sum((1, 2, 3), keepdim=True).clamp(min=1e-30)
            gradient = velocity = momentum * velocity + gradient / length
        x = threat.step(x, gradient, share or 2.5 / steps)
    if not keep_best:
        return x
    with torch.no_grad():
        best.offer(x, objective(x))
    return best.x


def checkpoints(steps: int) -> list[int]:
    """When Auto-PGD reviews its step sizes: after 22% of the steps, then ever sooner."""
    found, gap = [0], max(1, int(0.22 * steps))
    while found[-1] + gap <= steps:
        found.append(found[-1] + gap)
        gap = max(gap - max(1, int(0.03 * steps)), int(0.06 * steps), 1)
    return found[1:]


def auto_pgd(
    objective: Objective, threat: Threat, steps: int, restarts: int = 1, draws: int = 1
) -> Tensor:
    """Auto-PGD (Croce and Hein, ICML 2020), with a step size for each image.

    The first run starts from the clean image, which is far better than noise for lowering a
    reconstruction error; later runs start at random.
    """
    best = _auto_pgd_run(objective, threat, threat.origin, steps, draws)
    for _ in range(restarts - 1):
        again = _auto_pgd_run(objective, threat, threat.random(), steps, draws)
        best.offer(again.x, again.value)
    return best.x


def _auto_pgd_run(objective: Objective, threat: Threat, x: Tensor, steps: int, draws: int) -> Best:
    value, gradient = value_and_gradient(objective, x, draws)
    best, best_gradient, previous = Best(x, value), gradient, x
    share, rises = torch.full_like(value, 2.0), torch.zeros_like(value)
    halved, reviewed_value, reviewed_at = torch.ones_like(value).bool(), value, 0
    reviews = set(checkpoints(steps))
    for step in range(1, steps + 1):
        target = threat.step(x, gradient, per_image(share))
        if step > 1:
            target = threat.project(torch.lerp(2 * x - previous, target, 0.75))
        previous, x, last_value = x, target, value
        value, gradient = value_and_gradient(objective, x, draws)
        rises += value > last_value
        best_gradient = torch.where(per_image(best.offer(x, value)), gradient, best_gradient)
        if step in reviews:
            stalled = ~halved & (best.value <= reviewed_value)
            halved = (rises <= 0.75 * (step - reviewed_at)) | stalled
            share = torch.where(halved, share / 2, share)
            x = torch.where(per_image(halved), best.x, x)
            gradient = torch.where(per_image(halved), best_gradient, gradient)
            rises, reviewed_value, reviewed_at = torch.zeros_like(rises), best.value, step
    return best
