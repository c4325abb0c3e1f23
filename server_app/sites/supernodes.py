"""Flower's stock SuperNodes. Nobody has enrolled them, so the server asks each whether it has data, and its name."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from flwr.app import MessageType
from flwr.serverapp import Grid

from fedshift.common.config.options import split_names
from fedshift.common.config.request import Request
from fedshift.common.errors import RunError, UserError
from fedshift.common.protocol.site_messages import NAME_PATTERN
from fedshift.common.protocol.wire import addressed
from fedshift.server_app.messaging.exchange import Pace, exchange, no_fault
from fedshift.server_app.messaging.federation import NODE_WAIT
from fedshift.server_app.reporting.observer import Observer

_PACE = Pace(timeout=600, poll=0.1, in_flight=256)
_NO_DATA = "its node config has no `data`"
_ADVICE = """Start each SuperNode with --node-config 'data="/path/to/images" site="a-name"'."""


@dataclass
class _Survey:
    """What the nodes have answered, by node id."""

    names: dict[int, str] = field(default_factory=dict)
    unfit: dict[int, str] = field(default_factory=dict)  # why it cannot be a site
    can_mask: bool = True

    def update(self, grid: Grid) -> dict[str, int]:
        """Ask the nodes that are new, and return the sites that are online. A restart may change a node's id."""
        registered = {node.node_id: node.name for node in grid.get_nodes()}
        new = {str(node): node for node in registered if node not in self.names and node not in self.unfit}
        answered = exchange(grid, addressed(new, MessageType.QUERY, {"about": "node"}, {}), no_fault, _PACE, None)
        self.unfit |= {new[key]: reason for key, reason in answered.dropped.items()}
        for key, reply in answered.replies.items():
            self._note(new[key], registered[new[key]], reply.content["config"])
        return {name: node for node, name in self.names.items() if node in registered}

    def _note(self, node: int, registered: str, answer: Any) -> None:
        if not answer["has-data"]:
            self.unfit[node] = _NO_DATA
        elif names := [name for name in (answer["site"], registered, answer["folder"]) if re.match(NAME_PATTERN, name)]:
            self.names[node] = names[0]
            self.can_mask &= answer["can-mask"]
        else:
            self.unfit[node] = "its node config has no `site`, and the name of its data cannot stand in for one"

    def explain(self) -> str:
        return "\n".join(f"SuperNode {node}: {reason}" for node, reason in self.unfit.items())


_SURVEYS: WeakKeyDictionary[Grid, _Survey] = WeakKeyDictionary()


def sites_online(grid: Grid) -> dict[str, int]:
    """Their nodes. Behind `fedshift deploy server`, a site's name is the one under which its key is registered."""
    if grid in _SURVEYS:
        return _SURVEYS[grid].update(grid)
    return {node.name: node.node_id for node in grid.get_nodes()}


def for_supernodes(grid: Grid, request: Request, observer: Observer) -> Request:
    """Nodes with data of their own make the run a deployment. Nodes without any can only simulate."""
    _await_a_node(grid)
    survey = _SURVEYS[grid] = _Survey()
    online = survey.update(grid)
    named = split_names(request.get("sites") or ())
    if not (online or named) and set(survey.unfit.values()) == {_NO_DATA}:
        if not (request.get("data") or request.get("dataset")):
            raise UserError(f"No SuperNode has data. {_ADVICE} To simulate on them, give the run `data` or `dataset`.")
        return request
    if survey.unfit and not named:
        raise UserError(f"{survey.explain()}\n{_ADVICE} To do without some, name the others in the run's `sites`.")
    if survey.unfit:
        observer.warn(survey.explain())
    if shared := [name for name, count in Counter(survey.names.values()).items() if count > 1]:
        raise UserError(f"Several SuperNodes are called {shared[0]}. Give each a `site` of its own. {_ADVICE}")
    sites = list(named) or sorted(online)
    observer.say(f"The sites: {', '.join(sites)}.")
    settings: dict[str, Any] = {"engine": "deployment"} | ({} if named else {"sites": sites})
    if not survey.can_mask and request.get("secure-aggregation") is None:
        settings["secure-aggregation"] = False
        observer.warn("Stock SuperNodes have no keys to mask sums with, so the server sees each site's own records.")
    return replace(request, layers=[*request.layers, settings])


def _await_a_node(grid: Grid) -> None:
    deadline = time.monotonic() + NODE_WAIT
    while not list(grid.get_node_ids()):
        if time.monotonic() > deadline:
            raise RunError(f"No SuperNode connected within {NODE_WAIT} s.")
        time.sleep(1)
