"""Before and after the rounds of an adaptation: the closed-form start, and falling back to it."""

from dataclasses import dataclass
from typing import Any

import torch

from fedshift.common.errors import RunError
from fedshift.common.heads.start import FOLDS, Start
from fedshift.common.method import Server, Turn, frozen_copy
from fedshift.common.method.weights import RunningSum
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.records import CHOICE, CLASS_SUMS, START, WEIGHTS, Tensors, mismatch
from fedshift.common.results.choice import REASONS, Choice
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors, save_tensors
from fedshift.common.training.statistics import Statistics, folds_in, stacked
from fedshift.server_app.evaluation.queries import Query
from fedshift.server_app.messaging.requests import Requester
from fedshift.server_app.schedule import Schedule


@dataclass
class StartAndChoice:
    schedule: Schedule
    server: Server
    folder: RunFolder

    def begin(self, requester: Requester, plan: MaskingPlan, width: int) -> None:
        """Solve the sources' head on features of that width, and put it into the server's weights."""
        like = stacked([Statistics.empty(width, len(self.schedule.roster.classes))] * FOLDS)
        images = self.schedule.summarisers()
        total = RunningSum()  # The features lie on a grid, so the order of the replies does not matter.

        def take(client: str, record: Tensors) -> str | None:
            if mismatch(record, like) or (record["counts"] < 0).any() or record["counts"].sum() > images[client]:
                return "its sums are not those of its images"
            total.add(record)
            return None

        masked_like = like if plan.masks(CLASS_SUMS, 0) else None
        exchange, sums = Query(START, CLASS_SUMS, images, take).ask(requester, {}, masked_like=masked_like)
        requester.progress.count(exchange)
        record = sums[CLASS_SUMS] if sums else total.result()
        if not record or record["counts"].sum() < 2:
            raise RunError(f"Too few sources sent their sums for the start.\n{exchange.explain()}")
        start = Start.solved(folds_in(record))
        self.server.state[CLASS_SUMS] = start.as_record()
        self.server.weights = self._beginning_from(start, self.server.weights)
        save_tensors(self.folder.start, self.server.weights)

    def choose(self, requester: Requester) -> tuple[Choice, Tensors] | None:
        """Leave the chosen weights with the server, and return the others. None if the target has not adapted."""
        targets = self.schedule.audiences(Turn()).get("target", [])
        images = {m.name: m.train[0] for m in self.schedule.roster.members if m.name in targets}
        if not (self.schedule.settings.fall_back and images.keys() & requester.progress.devices.keys()):
            return None
        if not self.folder.start.exists():
            requester.federation.observer.warn("The method has no model from before adapting to fall back to.")
            return None
        adapted = self.server.weights
        start = load_tensors(self.folder.start)[0]
        sums = {name: record for name, record in self.server.state.items() if name == CLASS_SUMS}
        sent = self.server.fixed_weights.left_out_of
        reason, correction = self._ask_the_target(
            requester, images, {WEIGHTS: sent(adapted), START: sent(start), **sums}
        )
        choice = Choice.because(reason, corrected=bool(sums) and bool(correction.any()))
        if choice.corrected:
            start = self._beginning_from(Start.from_record(sums[CLASS_SUMS]).corrected(correction), start)
        self.server.weights, other = (adapted, start) if choice.delivered == "adapted" else (start, adapted)
        return choice, other

    def _ask_the_target(
        self, requester: Requester, images: dict[str, int], records: dict[str, Tensors]
    ) -> tuple[str, torch.Tensor]:
        classes = len(self.schedule.roster.classes)
        answer = {"reason": torch.tensor(list(REASONS).index("no-evidence"))}
        answer["correction"] = torch.zeros(classes, dtype=torch.float64)

        def take(client: str, record: Tensors) -> str | None:
            if mismatch(record, answer) or int(record["reason"]) not in range(len(REASONS)):
                return "its answer is no choice of a model"
            answer.update(record)
            return None

        Query(CHOICE, CHOICE, images, take).ask(requester, records)
        return list(REASONS)[int(answer["reason"])], answer["correction"]

    def _beginning_from(self, start: Start, weights: Tensors) -> Tensors:
        model: Any = frozen_copy(self.server.model, self.server.model.state_dict() | weights)
        model.start_from(start)
        return {name: tensor.clone() for name, tensor in model.state_dict().items() if name in weights}
