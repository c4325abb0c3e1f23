"""The settings of a run that teaches new domains to a finished one (`--init-from`)."""

from dataclasses import replace
from pathlib import Path

from fedshift.common.config.groups import Clients
from fedshift.common.config.options import Role, keys_of
from fedshift.common.config.reading import FileSettings
from fedshift.common.config.request import Request, read_run_config
from fedshift.common.config.settings import keys_with
from fedshift.common.errors import UserError
from fedshift.common.results.results_file import load_results
from fedshift.common.scenarios import find_scenario
from fedshift.common.scenarios.incremental import Incremental

_OFF = {"epsilon": "none", "folds": "none"}  # A stored config leaves these out when they are not in use.


def continuing(request: Request) -> Request:
    """Put the earlier run's settings under the user's, and what it learnt above them."""
    if request.get("init-from") is None:
        return request
    run = Path(request.get("init-from"))
    results = load_results(run)
    scenario = find_scenario(results.scenario)
    if results.status != "completed":
        raise UserError(f"The run in {run} has not finished. Continue it with --resume first.")
    earlier = read_run_config(run)
    kept = _OFF | earlier
    for key in sorted(keys_with(Role.KEPT) - earlier["options"].keys()):  # A name that both have is the method's.
        if (value := request.get(key)) is not None and key in kept and not _same(value, kept[key]):
            raise UserError(f"A run in --init-from keeps its {key}, which was {kept[key]}, not {value}.")

    stale = {"domains", "order", "deal-classes", "hold-out"} | (scenario.keys - Incremental().keys)
    if scenario.name != Incremental.name:
        stale |= keys_of(Clients)
    if request.get("data") not in (None, earlier.get("data")):  # These describe the earlier files.
        stale |= keys_of(FileSettings) - {"skip-unreadable", "group-by"}
    if request.get("dataset") not in (None, earlier["dataset"]):
        stale.add("data")
    elif request.get("data") and not request.get("dataset"):
        stale.add("dataset")
    if request.get("engine") == "deployment":
        stale.discard("dataset")
        stale.add("data")
        if not earlier["secure-aggregation"]:
            stale |= {"secure-aggregation", "min-group"}
        if earlier["engine"] != "deployment" and earlier["precision"] == "bf16":  # It may be slow at the sites.
            stale.add("precision")
    elif earlier["engine"] == "deployment":
        stale |= {"engine", "sites"}
    method = request.get("method")
    if method and ":" not in method and ":" not in earlier["method"] and method != earlier["method"]:
        raise UserError(f"The run in --init-from used {earlier['method']}, so it cannot go on with {method}.")
    inherited = {key: value for key, value in earlier.items() if key not in stale}
    inherited |= {"scenario": Incremental.name, "growing-classes": True}
    inherited |= scenario.continued(run, (request.get("engine") or inherited.get("engine")) != "deployment")
    trained = [name for name in results.domains if name != results.hold_out]
    learnt = {"earlier-domains": trained, "earlier-classes": list(results.classes)}
    return replace(request, layers=[inherited, *request.layers, learnt])


def _same(given: object, stored: object) -> bool:
    """`--set` leaves its values as text."""
    try:
        return float(str(given)) == stored
    except ValueError:
        return str(given).lower() == str(stored).lower()
