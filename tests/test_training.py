import torch

from principals.nn.training import Muon


def test_muon_moves_as_far_in_a_weak_direction_as_in_a_strong_one():
    torch.manual_seed(0)
    weight = torch.zeros(4, 2, 3, 3, requires_grad=True)
    rows = torch.linalg.qr(torch.randn(18, 4)).Q.T
    weight.grad = (torch.tensor([[1], [0.3], [0.1], [0.02]]) * rows).view(weight.shape)
    Muon([weight], 0.0).step(torch.tensor(1.0))
    moved = (-weight.detach().flatten(1) * rows).sum(1)
    assert 0 < moved.max() < 2 * moved.min()
