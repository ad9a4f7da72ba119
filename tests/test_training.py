import torch
from made_up import DEVICE

from principals.nn.training import Muon, training_steps


def test_muon_moves_as_far_in_a_weak_direction_as_in_a_strong_one():
    torch.manual_seed(0)
    weight = torch.zeros(4, 2, 3, 3, requires_grad=True)
    rows = torch.linalg.qr(torch.randn(18, 4)).Q.T
    weight.grad = (torch.tensor([[1], [0.3], [0.1], [0.02]]) * rows).view(weight.shape)
    Muon([weight], 0.0).step(torch.tensor(1.0))
    moved = (-weight.detach().flatten(1) * rows).sum(1)
    assert 0 < moved.max() < 2 * moved.min()


def test_replayed_steps_follow_their_data_and_their_rates():
    rates = torch.linspace(1, 0, 12, device=DEVICE)
    batches, current = torch.randn(12, 5, 3, device=DEVICE), torch.zeros(5, 3, device=DEVICE)

    def trained(batch, load=None):
        torch.manual_seed(0)
        net = torch.nn.Linear(3, 1).to(DEVICE)
        list(training_steps(net, lambda at: net(batch(at)).square().mean(), rates, 0.1, load=load))
        return net.weight

    replayed = trained(lambda _: current, lambda at: current.copy_(batches[at]))
    torch.testing.assert_close(replayed, trained(batches.__getitem__))
