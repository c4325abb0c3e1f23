"""The path on which records leave a client: noise first, then masks, as the settings and the site's policy demand."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedshift.client_app.order import Order
from fedshift.client_app.privacy.party import Party
from fedshift.client_app.privacy.releases import Releases
from fedshift.client_app.site import Site
from fedshift.common.errors import UserError
from fedshift.common.method import Sent, Update
from fedshift.common.method.server import is_closed_form
from fedshift.common.privacy import codec, protocol
from fedshift.common.privacy.primitives import digest_of
from fedshift.common.privacy.rules import SCORES, is_protected, masks_scores
from fedshift.common.wire import CALIBRATE, WITHHELD, Tensors
from fedshift.datasets.population import Rows, count


def take_step(site: Site, order: Order, received: dict[str, Tensors]) -> RecordDict:
    """Any step of a masked sum but the input, which comes with the work itself."""
    disclosure = Disclosure(site, order, received)
    if order.audience and (images := count(site.training_rows(order))) < site.config.settings.min_shard:
        return RecordDict({"metrics": MetricRecord({WITHHELD: images})})
    answer = disclosure.party.answer(disclosure.call)
    return RecordDict({"config": ConfigRecord({protocol.KEY: answer.model_dump_json()})})


@dataclass
class Disclosure:
    """It serves one message."""

    site: Site
    order: Order
    received: dict[str, Tensors]

    def __post_init__(self) -> None:
        self.settings = self.site.config.settings
        self.folder = self.site.private_folder(self.order)
        # Taken now, since a method may change what it has received.
        self.model = digest_of(self.received) if self.order.secure else b""

    @property
    def call(self) -> protocol.Call:
        if self.order.secure is None or not self.settings.secure_aggregation:
            raise UserError("the server does not follow the run's setting for secure aggregation")
        return self.order.secure

    @property
    def party(self) -> Party:
        order, policy = self.order, self.site.policy
        place = [self.site.run_name, order.server_round, order.stage_number, order.stage == CALIBRATE]
        asked = order.model_dump(mode="json", include={"task", "round", "stage", "audience", "calibration"})
        returns = self._returns() if order.audience else {}
        summed = {name for name, sent in returns.items() if sent.reduce != "gather"} or {SCORES}
        return Party(
            name=order.client,
            identity=self.site.identity,
            folder=self.folder,
            run=self.site.run_name,
            place=json.dumps(place),
            promises=json.dumps([self.site.terms, asked]),
            least=max(self.settings.min_group, policy.min_group),
            consents=not policy.secure_aggregation or summed <= set(policy.clear),
        )

    def check_stage(self) -> None:
        """Before the method touches an image, since even the way in which it fails could tell of them."""
        settings = self.settings
        if self.order.client == settings.target or not (settings.secure_aggregation or settings.epsilon):
            return
        self._returns()
        if not self.order.audience:
            raise UserError("the server does not say whom the stage is for")
        if settings.epsilon and self.received:  # With weights of the server's choosing, no sensitivity would hold.
            raise UserError("a stage with an epsilon must bring no weights and no other record")

    def of_stage(self, update: Update, loss: float | None) -> tuple[dict[str, Tensors], MetricRecord]:
        """The records and the metrics of the reply."""
        settings = self.settings
        rows = self.site.training_rows(self.order)
        plain = MetricRecord({"examples": int(update.examples)} | ({} if loss is None else {"loss": loss}))
        if self.order.client == settings.target or not (settings.secure_aggregation or settings.epsilon):
            self.site.policy.check_unprotected(set(update.records))
            return update.records, plain

        returns = self._returns()
        records = dict(update.records)
        summed = [name for name in records if name in returns and returns[name].reduce != "gather"]
        unmasked = () if settings.epsilon else settings.clear
        if refused := records.keys() - {*summed, *unmasked}:
            raise UserError(f"'{min(refused)}' is no sum or mean, so it must not leave in this run")
        if settings.epsilon:
            sharers = self.call.threshold if settings.secure_aggregation else 1
            releases = Releases(self.folder, self.site.policy, self.site.run_name)
            loss = None
            place = (self.order.task, self.order.audience)
            for name in summed:
                sensitivity = returns[name].sensitivity
                assert sensitivity  # check_privacy has seen to it.
                records[name] = releases.release(
                    records[name], sensitivity, self.site.own_names(rows), settings, sharers, place
                )
        if settings.secure_aggregation and summed:
            sums = {name: records.pop(name) for name in summed}
            numbers = {"examples": int(update.examples), "loss": loss or 0.0, "losses": int(loss is not None)}
            sums[protocol.NUMBERS] = {name: torch.tensor(number) for name, number in numbers.items()}
            shares = {name: int(update.examples) for name in summed if returns[name].reduce == "mean"}
            records |= self._masked(sums, shares, rows)
        return records, MetricRecord({"examples": count(rows)})  # The server knows that number already.

    def masks_scores(self) -> bool:
        """It raises if scores must not leave at all."""
        if self.site.policy.withholds_scores:
            raise UserError(f"its policy has a budget, and does not list '{SCORES}' under `clear`")
        if self.order.audience:  # The others might be training, and their sum would then hide nothing.
            raise UserError("the server asks for scores in a stage of training")
        if masks_scores(self.settings, self.order.client):
            return True
        self.site.policy.check_unprotected({SCORES})
        return False

    def of_scores(self, record: Tensors, rows: Rows) -> dict[str, Tensors]:
        return self._masked({SCORES: record}, {}, rows)

    def _masked(self, sums: dict[str, Tensors], shares: dict[str, int], rows: Rows) -> dict[str, Tensors]:
        try:
            vector = codec.encode(sums, shares, clients=len(self.call.sealed) + 1)
        except codec.OutOfRangeError as error:
            raise UserError(f"{error}; if training diverged, lower lr or set clip-norm") from None
        masked = self.party.mask(self.call, vector, self.model + codec.layout_of(sums), self._content(rows))
        return {protocol.MASKED: {"vector": torch.from_numpy(masked.view("int64"))}}

    def _content(self, rows: Rows) -> str:
        """Two sums with the same content differ only by who is in them. Each new draw of noise is other content."""
        trains = bool(self.order.audience)
        kind = self.order.stage if trains or self.order.stage == CALIBRATE else SCORES
        run = self.site.run_name if trains and self.settings.epsilon else ""
        # A closed-form sum depends on the images alone, so no record that comes with the question makes it new.
        model = "" if trains and is_closed_form(self.site.config.method.server) else self.model.hex()
        content = json.dumps([model, kind, sorted(self.site.own_names(rows)), run])
        return hashlib.sha256(content.encode()).hexdigest()

    def _returns(self) -> Mapping[str, Sent]:
        for stage in self.site.config.method.server.declared_stages:
            if stage.name == self.order.stage and is_protected(stage):
                return stage.returns
        raise UserError(f"the stage {self.order.stage!a} is not declared, so it cannot be protected")
