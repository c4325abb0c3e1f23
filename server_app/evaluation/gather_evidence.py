"""Gathering the evidence without labels. It changes no weight, and a run goes on without whatever is missing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.unlabelled import evidence_of, template
from fedshift.common.method import Server, Turn, average
from fedshift.common.method.weights import RunningSum
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.records import EVIDENCE, START, SUMMARY, WEIGHTS, Tensors, all_finite, mismatch
from fedshift.common.protocol.wire import addressed, pack, unpack_all
from fedshift.common.results.evidence import Evidence
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_tensors, save_tensors
from fedshift.server_app.checkpoint import Progress
from fedshift.server_app.messaging.collect import collect
from fedshift.server_app.messaging.exchange import is_withheld
from fedshift.server_app.messaging.requests import ClientRequest, Requester
from fedshift.server_app.schedule import Schedule


@dataclass
class EvidenceCollector:
    schedule: Schedule
    server: Server
    folder: RunFolder

    @property
    def _targets(self) -> list[str]:
        return self.schedule.audiences(Turn()).get("target", []) if self.schedule.settings.evidence else []

    def note_the_start(self, progress: Progress, is_last_round: bool) -> None:
        """After each round, keep the model that adaptation is compared with: the last that the target has no part in.

        If the target trains from the first round on, the mean of the sources' last models stands in for it.
        """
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
        records = {SUMMARY: summary} if summary else {}
        if self.folder.start.exists():
            records[START] = load_tensors(self.folder.start)[0]

        def take(client: str, record: Tensors) -> str | None:
            if mismatch(record, template(len(classes))) or record["after"].sum() != images[client]:
                return f"its evidence is not that of its {images[client]} images"
            found.append(evidence_of(record, classes))
            return None

        order = {"calibration": calibration.model_dump_json()} if calibration else {}
        self._ask(requester, EVIDENCE, images, records, order, take)
        return found[0] if found else None

    def _collect_summary(self, requester: Requester, like: Tensors, is_masked: bool) -> Tensors:
        total = RunningSum()

        def take(client: str, record: Tensors) -> str | None:
            if is_masked:
                return None
            if mismatch(record, like) or record["counts"] < 1:
                return "its summary is not that of any images"
            total.add(record)
            return None

        sums = self._ask(
            requester, SUMMARY, self.schedule.summarisers(), {}, {}, take, {SUMMARY: like} if is_masked else None
        )
        if sums and sums[SUMMARY]["counts"] < 1:
            requester.federation.observer.warn("The masked summary is not that of any images, so the run has none.")
            return {}
        return sums[SUMMARY] if sums else total.result()

    def _ask(
        self,
        requester: Requester,
        kind: str,
        images: dict[str, int],
        records: dict[str, Tensors],
        order: dict[str, str],
        take: Callable[[str, Tensors], str | None],
        masked: dict[str, Tensors] | None = None,
    ) -> dict[str, Tensors] | None:
        """Return the sums of the records in `masked`."""
        if not images:
            return None
        arrays = {name: pack(record) for name, record in {WEIGHTS: self.server.weights, **records}.items()}

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            return addressed(nodes, f"{MessageType.EVALUATE}.{kind}", config, arrays)

        def fault(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return None
            received = unpack_all(reply.content)
            reply.content = RecordDict()
            return take(client, received.get(kind, {})) if all_finite(received) else "it sent NaN or infinity"

        exchange, sums = collect(
            requester, ClientRequest(images, {"stage": kind} | order, write, fault, lambda so_far: 0), masked
        )
        if exchange.dropped:
            requester.federation.observer.warn(f"The {kind} at the end of the run leaves out {exchange.explain()}")
        return sums


def _like_a_summary(width: int) -> Tensors:
    shapes = {"gram": [width * (width + 1) // 2], "sums": [width, 1], "counts": [1]}
    return {name: torch.empty(shape, dtype=torch.float64) for name, shape in shapes.items()}
