"""Threat models, objectives and optimisers, and the attacks that they compose into."""

from principals.attacks.catalogue import ATTACKS, Attack, AttackConfig, Outcome, attack
from principals.attacks.threats import Ball, Box, Threat
from principals.nn.quantise import straight_through as bpda

__all__ = [
    "ATTACKS",
    "Attack",
    "AttackConfig",
    "Ball",
    "Box",
    "Outcome",
    "Threat",
    "attack",
    "bpda",
]
