"""The paper's novelty detectors, all on one auto-encoder and all scored by its error."""

from principals.methods.autoencoder.objectives.aae import AAE
from principals.methods.autoencoder.objectives.alocc import ALOCC
from principals.methods.autoencoder.objectives.arae import ARAE
from principals.methods.autoencoder.objectives.gpnd import GPND
from principals.methods.autoencoder.objectives.puzzle import PuzzleAE
from principals.methods.autoencoder.objectives.vae import VAE
from principals.methods.autoencoder.objectives.vqvae import VQVAE
from principals.methods.autoencoder.pieces import TrainingObjective

OBJECTIVES: dict[str, type[TrainingObjective]] = {
    "ae": TrainingObjective,
    "vae": VAE,
    "aae": AAE,
    "alocc": ALOCC,
    "gpnd": GPND,
    "arae": ARAE,
    "puzzle-ae": PuzzleAE,
    "vq-vae": VQVAE,
}
