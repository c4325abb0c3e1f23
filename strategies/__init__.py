"""The built-in methods, and finding any method by what the user calls it.

May import: common.
"""

import importlib
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Method, MethodOptions
from fedshift.common.plugins.references import load_file

if TYPE_CHECKING:
    from fedshift.strategies.adaptation.cpga import CPGA as CPGA
    from fedshift.strategies.adaptation.decision import Decision as Decision
    from fedshift.strategies.adaptation.fada import FADA as FADA
    from fedshift.strategies.adaptation.fade import FADE as FADE
    from fedshift.strategies.adaptation.fdac import FDAC as FDAC
    from fedshift.strategies.adaptation.kd3a import KD3A as KD3A
    from fedshift.strategies.adaptation.pl import PseudoLabel as PseudoLabel
    from fedshift.strategies.adaptation.shot import SHOT as SHOT
    from fedshift.strategies.adaptation.source_only import SourceOnly as SourceOnly
    from fedshift.strategies.adaptation.transda import TransDA as TransDA
    from fedshift.strategies.closed_form.fedridge import FedRidge as FedRidge
    from fedshift.strategies.closed_form.fedridge_adapt import FedRidgeAdapt as FedRidgeAdapt
    from fedshift.strategies.cross_silo.ditto import Ditto as Ditto
    from fedshift.strategies.cross_silo.fedavg import FedAvg as FedAvg
    from fedshift.strategies.cross_silo.fedbn import FedBN as FedBN
    from fedshift.strategies.cross_silo.fedprox import FedProx as FedProx
    from fedshift.strategies.cross_silo.scaffold import Scaffold as Scaffold
    from fedshift.strategies.incremental.feddualprompt import FedDualPrompt as FedDualPrompt
    from fedshift.strategies.incremental.fedewc import FedEWC as FedEWC
    from fedshift.strategies.incremental.fedl2p import FedL2P as FedL2P
    from fedshift.strategies.incremental.fedlwf import FedLwF as FedLwF
    from fedshift.strategies.incremental.finetune import Finetune as Finetune
    from fedshift.strategies.incremental.reffil import RefFiL as RefFiL
    from fedshift.strategies.tuned.fedtune import FedTune as FedTune

ENTRY_POINT_GROUP = "fedshift.methods"

_DEFAULT = "reffil"
FOR_STUDIES = "fedridge"  # the default of `fedshift compare`
_BUILT_IN = {
    "reffil": "incremental.reffil:RefFiL",
    "finetune": "incremental.finetune:Finetune",
    "fedlwf": "incremental.fedlwf:FedLwF",
    "fedewc": "incremental.fedewc:FedEWC",
    "fedl2p": "incremental.fedl2p:FedL2P",
    "feddualprompt": "incremental.feddualprompt:FedDualPrompt",
    "fedridge": "closed_form.fedridge:FedRidge",
    "fedtune": "tuned.fedtune:FedTune",
    "fedavg": "cross_silo.fedavg:FedAvg",
    "fedbn": "cross_silo.fedbn:FedBN",
    "fedprox": "cross_silo.fedprox:FedProx",
    "scaffold": "cross_silo.scaffold:Scaffold",
    "ditto": "cross_silo.ditto:Ditto",
    "fdac": "adaptation.fdac:FDAC",
    "source-only": "adaptation.source_only:SourceOnly",
    "pl": "adaptation.pl:PseudoLabel",
    "kd3a": "adaptation.kd3a:KD3A",
    "shot": "adaptation.shot:SHOT",
    "decision": "adaptation.decision:Decision",
    "transda": "adaptation.transda:TransDA",
    "cpga": "adaptation.cpga:CPGA",
    "fade": "adaptation.fade:FADE",
    "fada": "adaptation.fada:FADA",
    "fedridge-adapt": "closed_form.fedridge_adapt:FedRidgeAdapt",
}
_NAMES_OF_CLASSES = {place.partition(":")[2]: name for name, place in _BUILT_IN.items()}
_GIVEN: dict[str, type[Method]] = {}  # the classes that Python code has passed in


def _built_in_class(name: str) -> type[Method]:
    """`from fedshift.strategies import RefFiL` imports that method alone."""
    if name not in _NAMES_OF_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find_method(_NAMES_OF_CLASSES[name])


if not TYPE_CHECKING:  # A type checker would otherwise accept any name.
    __getattr__ = _built_in_class


def __dir__() -> list[str]:
    return [*globals(), *_NAMES_OF_CLASSES]


def method_references() -> dict[str, str]:
    """Every method that has a name, as `module:Class`. An installed one cannot displace a built-in one."""
    built_in = {name: f"{__name__}.{place}" for name, place in _BUILT_IN.items()}
    installed = entry_points(group=ENTRY_POINT_GROUP)
    return built_in | {point.name: point.value for point in installed if point.name not in built_in}


def adapter_for(method: type[Method]) -> type[Method]:
    """The default of `fedshift adapt` for a model of this method."""
    if hasattr(method.client, "adapt_alone"):
        return method
    return find_method("fedridge-adapt" if method.server.closed_form else "shot")


def reference_to(method: object) -> str:
    """What a run's config calls a method's class. This process finds it again even if it cannot be imported."""
    if not (isinstance(method, type) and issubclass(method, Method) and _is_method(method)):
        raise UserError(f"A method is a name, or a subclass of IncrementalMethod or AdaptationMethod, not {method!r}.")
    reference = f"{method.__module__}:{method.__qualname__}"
    if reference == f"{__name__}.{_BUILT_IN.get(method.name)}":
        return method.name
    _GIVEN[reference] = _with_checked_options(method)
    return reference


def is_built_in(reference: str) -> bool:
    return reference in _BUILT_IN


def find_method(reference: str | None) -> type[Method]:
    """Load a method given as a name, as `my.module:MyMethod` or as `my_file.py:MyMethod`."""
    reference = reference or _DEFAULT
    if reference in _GIVEN:
        return _GIVEN[reference]
    if reference in _BUILT_IN:  # Looking through the installed packages is slow.
        reference = f"{__name__}.{_BUILT_IN[reference]}"
    elif ":" not in reference:
        if reference.endswith(".py"):
            raise UserError(f"Name the class too, as in {reference}:MyMethod.")
        if reference not in (known := method_references()):
            raise UserError(f"Unknown method '{reference}'. {suggest(reference, known)}")
        reference = known[reference]
    place, _, attribute = reference.rpartition(":")
    try:
        module = load_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:  # It is the user's code, so anything may be wrong with it.
        raise UserError(f"Cannot load {place}: {type(error).__name__}: {error}") from error

    methods = {name: value for name, value in vars(module).items() if _is_method(value)}
    if attribute not in methods:
        hint = suggest(attribute, methods) if methods else ""
        if place == "__main__":
            hint = "It was defined in a notebook or a script, so define it again first."
        raise UserError(f"{place} has no subclass of IncrementalMethod or AdaptationMethod named '{attribute}'. {hint}")
    return _with_checked_options(methods[attribute])


def _with_checked_options(method: type[Method]) -> type[Method]:
    if not (isinstance(method.options, type) and issubclass(method.options, MethodOptions)):
        raise UserError(f"{method.__name__}.options must be a subclass of MethodOptions.")
    return method


def _is_method(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method) and hasattr(value, "scenario")
