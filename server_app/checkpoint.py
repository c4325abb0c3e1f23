"""All that the server needs to go on after a round, in one file that is replaced atomically."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from fedshift.common.errors import UserError
from fedshift.common.method import Server
from fedshift.common.protocol.records import WEIGHTS, Tensors, mismatch
from fedshift.common.protocol.roster import CHANGED_IMAGES
from fedshift.common.results.history import Event
from fedshift.common.results.results_file import Accuracy, history_of, load_results
from fedshift.common.scenarios import find_scenario
from fedshift.common.storage.tensor_files import load_groups, save_groups
from fedshift.common.text import listed
from fedshift.server_app.aggregation.contributions import Contribution
from fedshift.server_app.messaging.exchange import Exchange

_STATE = "state/"


class Progress(BaseModel):
    method: str
    images: str  # a fingerprint of the data
    frozen: str  # a fingerprint of the backbone's frozen part
    code: list[str] = []  # the hash of each state of outside code that has worked on this run
    cut: dict[str, str] = {}  # as in the roster, from when each domain was learnt
    earlier_rounds: int = 0  # of the runs that this one continues
    rounds: int = 0
    scores: list[Accuracy] = []  # one for each finished task that could be scored
    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    by_record: dict[str, dict[str, int]] = {"up": {}, "down": {}}  # bytes
    scoring_bytes: int = 0
    dropped_replies: int = 0
    withheld: dict[str, int] = {}  # "<task>/<client>" -> images
    devices: dict[str, str] = {}
    stored: dict[str, tuple[int, int]] = {}  # client -> the last round and stage at which it stored state
    warnings: list[str] = []
    contributions: list[Contribution] = []
    history: list[Event] = []  # of the runs that this one continues
    versions: list[str] = []  # of fedshift, that have worked on this run

    def count_scoring(self, exchange: Exchange) -> None:
        self.scoring_bytes += exchange.bytes_up + exchange.bytes_down
        self.dropped_replies += len(exchange.dropped)

    def count(self, exchange: Exchange) -> None:
        self.bytes_up += exchange.bytes_up
        self.bytes_down += exchange.bytes_down
        for way, sizes in {"up": exchange.up, "down": exchange.down}.items():
            self.by_record[way] = dict(Counter(self.by_record[way]) + sizes)
        self.dropped_replies += len(exchange.dropped)


class Snapshot:
    """A copy, so that the run can go on while it is saved."""

    def __init__(self, server: Server, progress: Progress) -> None:
        groups = {WEIGHTS: server.weights} | {f"{_STATE}{name}": tensors for name, tensors in server.state.items()}
        self._groups = {name: {key: t.detach().clone() for key, t in group.items()} for name, group in groups.items()}
        self._progress = progress.model_dump()

    def save(self, path: Path) -> None:
        save_groups(path, self._groups, progress=self._progress)


def save_checkpoint(path: Path, server: Server, progress: Progress) -> None:
    Snapshot(server, progress).save(path)


def restore_checkpoint(path: Path, server: Server, fresh: Progress) -> Progress:
    progress, weights, state = load_checkpoint(path)
    if progress.method != fresh.method:
        raise UserError(f"This run began with {progress.method}, so it cannot resume with {fresh.method}.")
    if not progress.images:
        raise UserError(f"The model in {path.parent} was made by a withdrawal, so there is nothing to resume.")
    if progress.images != fresh.images:
        differing = [name for name, images in progress.cut.items() if fresh.cut.get(name, images) != images]
        raise UserError(listed(CHANGED_IMAGES, (f"The domain '{name}' differs." for name in differing)))
    if progress.frozen != fresh.frozen:
        raise UserError("The backbone's weights have changed since this run began, so it cannot resume.")
    if problem := mismatch(weights, server.weights):
        raise UserError(f"The checkpoint does not fit the network of {fresh.method}: {problem}.")
    if progress.code[-1:] != fresh.code:
        if progress.code and fresh.code != [server.settings.accept_code]:
            raise UserError(
                "The code of the method or the backbone has changed since this run began, so it cannot resume. "
                f"Restore it, or go on all the same with --set accept-code={''.join(fresh.code)}"
            )
        progress.code = [*(progress.code or ["unknown"]), *fresh.code]
    server.weights, server.state = weights, state
    return progress


def inherit_checkpoint(
    path: Path, server: Server, fresh: Progress, earlier_images: str, same_clients: bool
) -> Progress:
    """Start from the last checkpoint of another run. Its scores go on; costs start again."""
    earlier, weights, state = load_checkpoint(path)
    if earlier.method != fresh.method:
        raise UserError(f"The run in --init-from used {earlier.method}, so it cannot go on with {fresh.method}.")
    if earlier.frozen != fresh.frozen:
        raise UserError("The backbone's weights have changed since the run in --init-from.")
    template = server.weights
    server.inherit(weights, state)
    if problem := mismatch(server.weights, template):
        has_grown = len(server.setup.classes) > len(server.settings.earlier_classes)
        hint = " To learn new classes, a network must declare its `class_axes`." if has_grown else ""
        raise UserError(f"These settings give another network than the run in --init-from has: {problem}.{hint}")
    unchanged = earlier.images == earlier_images  # That vouches for a domain even if `cut` lacks it.
    new = {name: value for name, value in fresh.cut.items() if unchanged or name not in server.settings.earlier_domains}
    scenario = find_scenario(load_results(path.parent).scenario)
    scores = scenario.carried_scores(earlier.scores, len(server.settings.earlier_domains))
    carried = {"scores": scores, "withheld": earlier.withheld, "cut": earlier.cut | new}
    carried |= {"contributions": earlier.contributions, "history": history_of(path.parent)}
    carried["stored"] = earlier.stored if same_clients else {}
    return fresh.model_copy(update={"earlier_rounds": earlier.earlier_rounds + earlier.rounds, **carried})


def load_checkpoint(path: Path) -> tuple[Progress, Tensors, dict[str, Tensors]]:
    groups, header = load_groups(path)
    weights = groups.pop(WEIGHTS)
    state = {name.removeprefix(_STATE): group for name, group in groups.items()}
    return Progress.model_validate(header["progress"]), weights, state
