"""The paper's defences. Each runs on every detector, with or without adversarial training."""

from principals.methods.defences.adversarial import FD, PGDAT, SAT
from principals.methods.defences.apae import APAE
from principals.methods.defences.principal import Principal, VectorPCA, VectorPCAWithFD
from principals.methods.defences.rotation import SOAP, RotNetAT
from principals.methods.pieces import Defence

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
