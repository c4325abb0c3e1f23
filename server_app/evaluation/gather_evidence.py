"""Gathering the evidence without labels. It changes no weight, and a run goes on without whatever is missing."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.unlabelled import evidence_of, template
from fedshift.common.method import Server, Turn, average
from fedshift.common.method.server import weights_to_send
from fedshift.common.method.weights import RunningSum
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.records import (
    CLASS_SUMS,
    EVIDENCE,
    START,
    SUMMARY,
    WEIGHTS,
    Tensors,
    mismatch,
)
from fedshift.common.results.evidence import Evidence
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors, save_tensors
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.evaluation.queries import Query
from fedshift.server_app.messaging.requests import Requester
from fedshift.server_app.schedule import Schedule


@dataclass
class EvidenceCollector:
    schedule: Schedule
    server: Server
    folder: RunFolder

    @property
    def _targets(self) -> list[str]:
        return self.schedule.audiences(Turn()).get("target", [])

    def note_the_start(self, progress: Progress, is_last_round: bool) -> None:
        """After each round, keep the model that adaptation is compared with: the last that the target has no part in.

        If the target trains from the first round on, the mean of the sources' last models stands in for it.
        """
        settings = self.schedule.settings
        has_its_start = CLASS_SUMS in self.server.state and self.folder.start.exists()
        if has_its_start or not (settings.evidence or settings.fall_back):
            return
        sources = [update.records.get(WEIGHTS, {}) for update in getattr(self.server, "source_updates", [])]
        for target in self._targets:
            if target not in progress.devices:
                save_tensors(self.folder.start, self.server.weights)
            elif is_last_round and sources and not self.folder.start.exists():
                save_tensors(self.folder.start, self.server.weights | average(sources))

    @staticmethod
    def needs_a_summary(server: Server) -> bool:
        """From the clients, as against one that the method keeps itself. None leaves them under an epsilon."""
        keeps_its_own = type(server).summary_of_features is not Server.summary_of_features
        return server.settings.evidence and not (keeps_its_own or server.settings.epsilon)

    def summarise(self, requester: Requester, plan: MaskingPlan, width: Callable[[], int]) -> Tensors | None:
        """Save the sums of the training images' features, of which there are `width`."""
        summary = self.server.summary_of_features()
        if SUMMARY in plan.masked or SUMMARY in plan.unmasked:
            summary = self._collect_summary(requester, _like_a_summary(width()), is_masked=SUMMARY in plan.masked)
        if summary:
            save_tensors(self.folder.summary, summary)
        return summary

    def examine(
        self, requester: Requester, summary: Tensors | None, calibration: Calibration | None
    ) -> Evidence | None:
        classes = self.schedule.roster.classes
        found = []
        images = {m.name: m.train[0] for m in self.schedule.roster.members if m.name in self._targets}
        if not (images and self.schedule.settings.evidence):
            return None
        records = {WEIGHTS: weights_to_send(self.server)} | ({SUMMARY: summary} if summary else {})
        if self.folder.start.exists():
            records[START] = self.server.fixed_weights.left_out_of(load_tensors(self.folder.start)[0])

        def take(client: str, record: Tensors) -> str | None:
            if mismatch(record, template(len(classes))) or record["after"].sum() != images[client]:
                return f"its evidence is not that of its {images[client]} images"
            found.append(evidence_of(record, classes))
            return None

        order = {"calibration": calibration.model_dump_json()} if calibration else {}
        Query(EVIDENCE, EVIDENCE, images, take).ask(requester, records, order)
        return found[0] if found else None

    def _collect_summary(self, requester: Requester, like: Tensors, is_masked: bool) -> Tensors:
        total = RunningSum()

        def take(client: str, record: Tensors) -> str | None:
            if mismatch(record, like) or record["counts"] < 1:
                return "its summary is not that of any images"
            total.add(record)
            return None

        query = Query(SUMMARY, SUMMARY, self.schedule.summarisers(), take)
        sums = query.ask(
            requester, {WEIGHTS: weights_to_send(self.server)}, masked_like=like if is_masked else None
        ).sums
        if sums and sums[SUMMARY]["counts"] < 1:
            requester.federation.observer.warn("The masked summary is not that of any images, so the run has none.")
            return {}
        return sums[SUMMARY] if sums else total.result()


def _like_a_summary(width: int) -> Tensors:
    shapes = {"gram": [width * (width + 1) // 2], "sums": [width, 1], "counts": [1]}
    return {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}
