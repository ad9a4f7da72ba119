"""One-class novelty detection that holds up under attack."""

import importlib
from typing import TYPE_CHECKING, Any

from principals.errors import PrincipalsError
from principals.version import VERSION

if TYPE_CHECKING:
    from principals import annotating, attacks, feeds, leaking, nn, report
    from principals.alarms import Alarms
    from principals.auditing import Audit, audit
    from principals.data.sources import Failure
    from principals.estimator import NoveltyDetector
    from principals.evaluating import Evaluation, evaluate
    from principals.exporting import export
    from principals.fitting import fit
    from principals.model import Model, load
    from principals.verdicts import Region, Verdict

__version__ = VERSION
__all__ = [
    "Alarms",
    "Audit",
    "Evaluation",
    "Failure",
    "Model",
    "NoveltyDetector",
    "PrincipalsError",
    "Region",
    "Verdict",
    "annotating",
    "attacks",
    "audit",
    "evaluate",
    "export",
    "feeds",
    "fit",
    "leaking",
    "load",
    "nn",
    "report",
]

# Imported on first use, so that `principals --help` does not wait for PyTorch.
_HOMES = {
    "Alarms": "alarms",
    "Audit": "auditing",
    "Evaluation": "evaluating",
    "Failure": "data.sources",
    "Model": "model",
    "NoveltyDetector": "estimator",
    "Region": "verdicts",
    "Verdict": "verdicts",
    "audit": "auditing",
    "evaluate": "evaluating",
    "export": "exporting",
    "fit": "fitting",
    "load": "model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'principals' has no attribute {name!r}")
    module = importlib.import_module(f"principals.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
