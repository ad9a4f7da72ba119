"""Other people's tools, set to do the same job as ours."""

import foolbox
import torch


def foolbox_pgd(scorer, x, anomalous, eps, steps):
    """foolbox's L-infinity PGD, with its default step, on the score as a two-class problem."""

    class TwoClasses(torch.nn.Module):
        def forward(self, images):
            scores = scorer(images)
            return torch.stack([torch.zeros_like(scores), scores], 1)

    model = foolbox.PyTorchModel(TwoClasses().eval(), bounds=(0, 1), device=x.device)
    return foolbox.attacks.LinfPGD(steps=steps)(model, x, anomalous.long(), epsilons=eps)[1]
