"""What each site works out for itself from the final model: its own head, and its part of a comparison."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from flwr.app import ConfigRecord, Message, MessageType

from fedshift.common.errors import RunError, UserError
from fedshift.common.evaluation.count_records import expanded, from_record
from fedshift.common.evaluation.metrics import AnyCounts
from fedshift.common.method import Server, folds_in
from fedshift.common.method.server import weights_to_send
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.privacy.rules import LEAST_TO_SHARE
from fedshift.common.protocol.records import FEDERATED, FIGURES, SUMMARY, WEIGHTS, Tensors
from fedshift.common.protocol.wire import addressed, pack, unpack_all
from fedshift.common.results.comparison import ARMS, SiteComparison
from fedshift.common.training.statistics import without_fold
from fedshift.server_app.messaging.exchange import Exchange, Fault, is_withheld, no_fault
from fedshift.server_app.messaging.requests import ClientRequest, Requester
from fedshift.server_app.schedule import Schedule


def shares_sums(server: Server, sites: int) -> bool:
    """Whether each site gets the total of that many sites' sums."""
    settings = server.settings
    is_harmless = sites >= LEAST_TO_SHARE or not settings.deployed or settings.epsilon is not None
    has_sums = server.closed_form or server.shares_summary
    return has_sums and bool(settings.site_heads or settings.study) and is_harmless


@dataclass
class AtEachSite:
    requester: Requester
    schedule: Schedule
    server: Server
    plan: MaskingPlan
    trained: list[str]  # the clients whose replies are in the model

    def fit_heads(self) -> list[str]:
        """Return the sites that now have one. A site that is alone has the model for its head."""
        if not self.schedule.settings.site_heads or len(self._sites) < 2:
            return []
        summary = self.server.summary_of_features() if shares_sums(self.server, len(self.trained)) else None
        exchange = self._ask("heads", {SUMMARY: summary} if summary and "ridge" in summary else {}, no_fault)
        if exchange.dropped:
            self.requester.federation.observer.warn(f"--resume asks again for a head of {exchange.explain()}")
        return list(exchange.replies)

    def compare(self) -> tuple[dict[str, SiteComparison], dict[str, AnyCounts]]:
        """Only simulated sites also send the counts of their personal models."""
        if not shares_sums(self.server, len(self.trained)):
            raise UserError(f"Fewer than {LEAST_TO_SHARE} sites have sent their sums. Compare those with --sites.")
        found = {}
        counts = {}

        def take(client: str, reply: Message) -> str | None:
            if is_withheld(reply):
                return None
            found[client] = SiteComparison.model_validate_json(str(reply.content["config"][FIGURES]))
            if not self.schedule.settings.deployed:
                counts[client] = from_record(expanded(unpack_all(reply.content)["personal"]))
            scores = found[client].scores
            is_whole = set(ARMS) - {"pooled"} <= scores.keys() <= set(ARMS)
            is_right = all(each.is_about(self.schedule.roster.classes) for each in scores.values())
            return None if is_whole and is_right else "its figures are not those of a comparison"

        sums = self.server.sums_by_fold()
        exchange = self._ask("study", {SUMMARY: sums, FEDERATED: self._head_for_each_fold(sums)}, take)
        if exchange.dropped or exchange.withheld:
            raise RunError(f"Not every site has compared the models.\n{exchange.explain()}")
        in_order = {site: counts[site] for site in self._sites if site in counts}
        return {site: found[site] for site in self._sites}, in_order

    @property
    def _sites(self) -> dict[str, int]:
        return {member.name: member.train[0] for member in self.schedule.roster.members if member.train[0]}

    def _head_for_each_fold(self, sums: Tensors) -> Tensors:
        method = self.requester.federation.job.config.method()
        folds = folds_in(sums)
        scored = range(self.schedule.settings.study or 0)
        solved = [method.head_from(without_fold(folds, fold), self.server.setup) for fold in scored]
        return {
            "weight": torch.stack([head.weight for head, _ in solved]),
            "bias": torch.stack([head.bias for head, _ in solved]),
            "ridge": torch.tensor([ridge for _, ridge in solved]),
        }

    def _ask(self, kind: str, records: dict[str, Tensors], fault: Fault) -> Exchange:
        records = {WEIGHTS: weights_to_send(self.server), **records}
        arrays = {name: pack(record) for name, record in records.items()}

        def write(nodes: dict[str, int], config: ConfigRecord) -> Iterable[Message]:
            return addressed(nodes, f"{MessageType.EVALUATE}.{kind}", config, arrays)

        # Noisy sums are no site's own, so nothing can be taken out of them.
        summed = [] if self.schedule.settings.epsilon else self.trained
        order = {"stage": kind, "summed": summed, "was-masked": bool(self.plan.masked.keys() - {SUMMARY})}
        everyone = len(self._sites) if kind == "study" else 0
        exchange = self.requester.ask(ClientRequest(self._sites, order, write, fault, lambda so_far: everyone))
        self.requester.progress.dropped_replies += len(exchange.dropped)
        return exchange
