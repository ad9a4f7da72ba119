"""The one training loop, for every detector and classifier."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from principals.errors import PrincipalsError
from principals.support.progress import track
from principals.support.replay import replays
from principals.support.runtime import device_of, reuse_freed_memory


class Muon:
    """Momentum, with each update's singular values levelled (Jordan et al., 2024).

    `torch.optim.Muon` takes no convolutions, and needs bfloat16, which many processors lack.
    """

    def __init__(self, weights: Sequence[Tensor], weight_decay: float) -> None:
        self.velocities = {weight: torch.zeros_like(weight).flatten(1) for weight in weights}
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self, learning_rate: Tensor) -> None:
        """Move each weight about as far as Adam would."""
        for weight, velocity in self.velocities.items():
            assert weight.grad is not None
            gradient = weight.grad.flatten(1)
            update = gradient.lerp(velocity.lerp_(gradient, 0.1), 0.9)
            update /= update.norm() + 1e-12
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            update = 0.2 * max(update.shape) ** 0.5 * update.view(weight.shape)
            weight.sub_(learning_rate * (update + self.weight_decay * weight))


def trapezoid(steps: int) -> Tensor:
    """Rise for 5% of the steps, hold, and fall to zero over the last 60%."""
    t = (torch.arange(steps) + 0.5) / steps
    return torch.minimum(t / 0.05, (1 - t) / 0.6).clamp(max=1)


def staircase(steps: int, drops: Sequence[int]) -> Tensor:
    """Divide by ten at each of the given steps."""
    return 0.1 ** (torch.arange(steps)[:, None] >= torch.tensor(drops)).sum(1)


def shuffled_batches(count: int, batch: int, steps: int, device: torch.device) -> Tensor:
    """A (steps, batch) table of indices that runs through one shuffled epoch after another."""
    epochs = -(-steps * batch // count)
    order = torch.cat([torch.randperm(count) for _ in range(epochs)])
    return order[: steps * batch].view(steps, batch).to(device)


def training_steps(
    module: nn.Module,
    loss: Callable[[int], Tensor],
    rates: Tensor,
    learning_rate: float,
    weight_decay: float = 0.0,
    decoupled: bool = False,
    orthogonal: Sequence[Tensor] = (),
    load: Callable[[int], None] | None = None,
) -> Iterator[int]:
    """Minimise `loss(step)`, yielding after each step. `module` ends in evaluation mode.

    `rates` scales the learning rate at each step. The `orthogonal` weights follow Muon, and the
    rest Adam. With `load`, which puts all that a step needs in place, `loss` must ignore its
    argument and meet the terms of `replays`.
    """
    reuse_freed_memory()
    device = device_of(module)
    rates, current = rates.to(device), torch.zeros((), device=device)
    muon = Muon(orthogonal, weight_decay)
    optimiser = torch.optim.Adam(
        [weight for weight in module.parameters() if weight not in muon.velocities],
        current,
        betas=(0.9, 0.99 if decoupled else 0.999),
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled,
        fused=True,
        capturable=device.type == "cuda",
    )

    def descend() -> None:
        module.zero_grad()
        with torch.enable_grad():
            loss(step).backward()
        optimiser.step()
        muon.step(current)

    module.train()
    replayed = replays(descend, device)
    for step in range(len(rates)):
        current.copy_(learning_rate * rates[step])
        if load:
            load(step)
            next(replayed)
        else:
            descend()
        yield step + 1
    module.zero_grad()
    module.eval()
    if not all(tensor.isfinite().all() for tensor in module.state_dict().values()):
        raise PrincipalsError("training diverged; try another --seed")


def run_training(steps: Iterator[int], total: int) -> None:
    """Run `training_steps` to its end, showing progress."""
    for _ in track(steps, "training", total):
        pass
