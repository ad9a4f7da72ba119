"""What an attacker maximises. `y` is +1 for normal images and -1 for anomalies."""

from collections.abc import Callable

import torch
from torch import Tensor

from principals.attacks.gradient import Objective
from principals.nn.quantise import straight_through
from principals.nn.scorer import Reconstruction

ScoreFn = Callable[[Tensor], Tensor]


def distance(a: Tensor, b: Tensor) -> Tensor:
    """The L2 distance between images, with a zero gradient where they are equal."""
    return torch.linalg.vector_norm(a - b, dim=(1, 2, 3))


def score(scorer: ScoreFn, y: Tensor) -> Objective:
    """Equation 2: raise the score of normal images and lower that of anomalies."""
    return lambda x: y * scorer(x)


def oblivious(scorer: Reconstruction, y: Tensor) -> Objective:
    """The same, unaware of any test-time defence."""
    return lambda x: y * scorer.plain_errors(scorer.frontend(x)).mean((1, 2, 3))


def knowledgeable(
    scorer: Reconstruction, y: Tensor, weight: float, clean: Tensor | None = None
) -> Objective:
    """Equation 14: also void the latent layer. With `clean`, equation 15: move its output."""
    net, frontend = scorer.net, scorer.frontend
    anchor = None if clean is None else net.latent(net.encode(frontend(clean))).detach()

    def objective(x: Tensor) -> Tensor:
        x = frontend(x)
        z = net.encode(x)
        principal = net.latent(z)
        extra = -distance(principal, z) if anchor is None else distance(principal, anchor)
        return y * distance(frontend.blank(net.reconstruct(z)), x) + weight * extra

    return objective


def latent(scorer: Reconstruction, y: Tensor, clean: Tensor) -> Objective:
    """Equation 16: move the encoder's output."""
    anchor = scorer.net.encode(scorer.frontend(clean)).detach()
    return lambda x: y * distance(scorer.net.encode(scorer.frontend(x)), anchor)


def clean_target(scorer: Reconstruction, y: Tensor, clean: Tensor) -> Objective:
    """Equation 17: measure the reconstruction against the clean image."""
    net, frontend = scorer.net, scorer.frontend
    return lambda x: y * distance(frontend.blank(net(frontend(x))), frontend(clean))


def approximated(scorer: Reconstruction, y: Tensor, stand_in: ScoreFn) -> Objective:
    """Appendix A4: run the true latent layer forwards, and a learned stand-in backwards."""
    net, frontend = scorer.net, scorer.frontend

    def objective(x: Tensor) -> Tensor:
        x = frontend(x)
        z = net.encode(x)
        output = net.decode(straight_through(net.latent(z), stand_in(z)))
        return y * distance(frontend.blank(output), x)

    return objective
