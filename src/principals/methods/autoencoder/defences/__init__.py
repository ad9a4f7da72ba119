"""The paper's defences. Each runs on every detector, with or without adversarial training."""

from principals.methods.autoencoder.defences.adversarial import FD, PGDAT, SAT
from principals.methods.autoencoder.defences.apae import APAE
from principals.methods.autoencoder.defences.principal import Principal, VectorPCA, VectorPCAWithFD
from principals.methods.autoencoder.defences.rotation import SOAP, RotNetAT
from principals.methods.autoencoder.pieces import Defence

DEFENCES: dict[str, type[Defence]] = {
    "none": Defence,
    "pgd-at": PGDAT,
    "fd": FD,
    "sat": SAT,
    "rotnet-at": RotNetAT,
    "soap": SOAP,
    "apae": APAE,
    "principals": Principal,
    "vector-pca": VectorPCA,
    "vector-pca-fd": VectorPCAWithFD,
}
