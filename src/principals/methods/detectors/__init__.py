"""The paper's novelty detectors, all on one auto-encoder and all scored by its error."""

from principals.methods.detectors.aae import AAE
from principals.methods.detectors.alocc import ALOCC
from principals.methods.detectors.arae import ARAE
from principals.methods.detectors.gpnd import GPND
from principals.methods.detectors.puzzle import PuzzleAE
from principals.methods.detectors.vae import VAE
from principals.methods.detectors.vqvae import VQVAE
from principals.methods.pieces import Detector

DETECTORS: dict[str, type[Detector]] = {
    "ae": Detector,
    "vae": VAE,
    "aae": AAE,
    "alocc": ALOCC,
    "gpnd": GPND,
    "arae": ARAE,
    "puzzle-ae": PuzzleAE,
    "vq-vae": VQVAE,
}
