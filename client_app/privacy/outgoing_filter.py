"""The path on which records leave a client: noise first, then masks, as the settings and the site's policy demand."""

import hashlib
import json
from dataclasses import dataclass

import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.releases import Occasion, Releases
from fedshift.client_app.privacy.secagg_client import SecAggClient
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.common.errors import RefusalError, UserError
from fedshift.common.method import Stage, Update
from fedshift.common.method.logbook import PREFIX
from fedshift.common.method.server import can_withdraw
from fedshift.common.privacy import codec, protocol
from fedshift.common.privacy.noise import tasks_of
from fedshift.common.privacy.primitives import digest_of
from fedshift.common.privacy.rules import SCORES, is_protected, masks_scores, shares_noise
from fedshift.common.protocol.records import BY_GROUP, CALIBRATE, CLASS_SUMS, SUMMARY, WITHHELD, Tensors
from fedshift.common.protocol.wire import pack
from fedshift.datasets.partition.clients import Rows

# Sums outside a run's rounds that may be over other clients than its scores. The ledger has the values.
_APART = {CALIBRATE: True, SUMMARY: SUMMARY, CLASS_SUMS: CLASS_SUMS, BY_GROUP: BY_GROUP}
_PROMISED = {"task", "round", "stage", "audience", "calibration", "shared", "own_heads"}  # to all in a masked sum


def take_step(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    """Any step of a masked sum but the input, which comes with the work itself."""
    outgoing = OutgoingFilter(site, request, received)
    if request.audience and site.has_too_few(rows := site.training_rows(request)):
        return outgoing.withheld(rows)
    if request.audience and outgoing.shares_noise:  # Only now does it know with how many.
        site.check_budget(outgoing.sharers)
    answer = outgoing.secagg.answer(outgoing.call)
    return RecordDict({"config": ConfigRecord({protocol.KEY: answer.model_dump_json()})})


@dataclass
class OutgoingFilter:
    """It serves one message."""

    site: ClientRuntime
    request: MessageConfig
    received: dict[str, Tensors]

    def __post_init__(self) -> None:
        self.settings = self.site.config.settings
        self.folder = self.site.private_folder(self.request)
        # Taken now, since a method may change what it has received.
        self.model = digest_of(self.received) if self.request.secure else b""

    @property
    def call(self) -> protocol.Call:
        if self.request.secure is None or not self.settings.secure_aggregation:
            raise RefusalError("the server does not follow the run's setting for secure aggregation")
        return self.request.secure

    @property
    def secagg(self) -> SecAggClient:
        request, policy = self.request, self.site.policy
        place = [self.site.run_name, request.server_round, request.stage_number, _APART.get(request.stage, False)]
        asked = request.model_dump(mode="json", include=_PROMISED)
        returns = self._stage().returns if request.audience else {}
        summed = {name for name, sent in returns.items() if sent.reduce != "gather"} or {self._kind}
        has_consent = not policy.secure_aggregation or summed <= set(policy.clear)
        return SecAggClient(
            name=request.client,
            identity=self.site.identity(),
            folder=self.folder,
            run=self.site.run_name,
            place=json.dumps(place),
            promises=json.dumps([self.site.terms, asked]),
            least=max(self.settings.min_group, policy.min_group),
            consents=has_consent and not (request.audience and self.shares_noise),  # Its share alone is too little.
        )

    @property
    def sites_in_the_sum(self) -> int:
        return len(self.call.sealed) + 1

    @property
    def shares_noise(self) -> bool:
        return bool(self.settings.epsilon) and shares_noise(self.settings)

    @property
    def sharers(self) -> int:
        """How many clients together add the whole noise."""
        return self.call.threshold if self.shares_noise else 1

    @property
    def adds_noise(self) -> bool:
        return self._is_protected and bool(self.settings.epsilon)

    @property
    def sends_figures(self) -> bool:
        return not masks_scores(self.settings, self.request.client)

    @property
    def is_masked(self) -> bool:
        """With `auto`, the server says of each stage whether it is, and `check_announced` holds it to its word."""
        return self.settings.secure_aggregation is True or self.request.secure is not None

    @property
    def _is_protected(self) -> bool:
        return self.request.client != self.settings.target and (self.is_masked or bool(self.settings.epsilon))

    @property
    def _kind(self) -> str:
        """Of what is summed outside training."""
        return self.request.stage if self.request.stage in (SUMMARY, CLASS_SUMS) else SCORES

    def withheld(self, rows: Rows) -> RecordDict:
        return RecordDict({"metrics": MetricRecord({WITHHELD: self.site.count_to_tell(rows)})})

    def check_stage(self) -> None:
        """Before the method touches an image, since even the way in which it fails could tell of them."""
        if not self._is_protected:
            return
        stage = self._stage()
        if not self.request.audience:
            raise RefusalError("the server does not say whom the stage is for")
        if self.adds_noise:
            self._check_occasion(stage)

    def _check_occasion(self, stage: Stage) -> None:
        """The noise is set for the releases that the method declares, so there must be no other."""
        request = self.request
        if request.audience != stage.to:
            raise RefusalError(f"the stage '{stage.name}' is for '{stage.to}', and not for {request.audience!a}")
        if request.task not in tasks_of(self.settings):
            raise RefusalError(f"the run's epsilon does not cover a task {request.task}")
        if stage.every_round and not 1 <= request.round <= self.settings.rounds:
            raise RefusalError(
                f"the run's epsilon covers {self.settings.rounds} round(s), and no round {request.round}"
            )
        if self.received and not stage.send_weights:  # Its sensitivity need not hold for what the server chooses.
            raise RefusalError(f"with an epsilon, the stage '{stage.name}' must bring no weights and no other record")

    def of_stage(
        self, update: Update, loss: float | None, logged: dict[str, float], rows: Rows
    ) -> tuple[dict[str, Tensors], MetricRecord]:
        """The records and the metrics of the reply. What the method has logged is one client's, so no mask hides it."""
        settings = self.settings
        plain = MetricRecord({"examples": int(update.examples)} | ({} if loss is None else {"loss": loss}))
        plain.update({PREFIX + name: value for name, value in logged.items()})
        if not self._is_protected:
            self.site.policy.check_unprotected(set(update.records))
            self.site.check_announced(update.records, self.request.task)
            return update.records, plain

        returns = self._stage().returns
        records = dict(update.records)
        summed = [name for name in records if name in returns and returns[name].reduce != "gather"]
        is_limited = settings.epsilon or settings.secure_aggregation is True
        if is_limited and (refused := records.keys() - {*summed, *(() if settings.epsilon else settings.clear)}):
            raise RefusalError(f"'{min(refused)}' is no sum or mean, so it must not leave in this run")
        self.site.check_announced(records.keys() - (summed if self.is_masked else ()), self.request.task)
        if settings.epsilon:
            releases = Releases(self.folder, self.site.policy, self.site.run_name)
            loss = None
            for name in summed:
                records[name] = releases.release(records[name], self._occasion(rows), settings, self.sharers)
        told = self.site.count_to_tell(rows)  # The server knows that number already.
        if self.is_masked and summed:
            sums = {name: records.pop(name) for name in summed}
            if can_withdraw(self.site.config.method.server) and settings.keep_contributions:
                self.site.keep_own_sums(self.request.task, sums)
            examples = told if settings.epsilon else int(update.examples)
            numbers = {"examples": examples, "loss": loss or 0.0, "losses": int(loss is not None)}
            sums[protocol.NUMBERS] = {name: torch.tensor(number) for name, number in numbers.items()}
            shares = {name: examples for name in summed if returns[name].reduce == "mean"}
            records |= self.masked(sums, rows, shares)
        return records, MetricRecord({"examples": told})

    def check_sums(self, record: str) -> None:
        """Before sums of features are made outside a stage."""
        if not self.is_masked:
            self.site.policy.check_unprotected({record})
            self.site.check_announced({record}, self.request.task)

    def of_sums(self, sums: dict[str, Tensors], rows: Rows) -> RecordDict:
        records = self.masked(sums, rows) if self.is_masked else sums
        return RecordDict({name: pack(record) for name, record in records.items()})

    def masks_scores(self) -> bool:
        """It raises if scores must not leave at all."""
        if self.site.policy.withholds_scores:
            raise RefusalError(f"its policy has a budget, and does not list '{SCORES}' under `clear`")
        if self.request.audience:  # The others might be training, and their sum would then hide nothing.
            raise RefusalError("the server asks for scores in a stage of training")
        if masks_scores(self.settings, self.request.client) or self.request.secure:
            return True
        self.site.policy.check_unprotected({SCORES})
        return False

    def masked(self, sums: dict[str, Tensors], rows: Rows, shares: dict[str, int] | None = None) -> dict[str, Tensors]:
        try:
            vector = codec.encode(sums, shares or {}, self.sites_in_the_sum)
        except codec.OutOfRangeError as error:
            raise UserError(f"{error}; if training diverged, lower lr or set clip-norm") from None
        masked = self.secagg.mask(self.call, vector, self.model + codec.layout_of(sums), self._content(rows))
        return {protocol.MASKED: {"vector": torch.from_numpy(masked.view("int64"))}}

    def _content(self, rows: Rows) -> str:
        """Two sums with the same content differ only by who is in them. Each new draw of noise is other content."""
        trains = bool(self.request.audience)
        kind = self.request.stage if trains or self.request.stage in _APART else SCORES
        domains = sorted(self.site.own_names(rows))
        if trains and self.settings.epsilon:  # A release is repeated whatever weights come with the request.
            content = json.dumps(["", kind, domains, self.site.run_name, *self._occasion(rows).label])
        else:
            # A stage without weights depends on the images alone, so no record that comes with it makes it new.
            model = "" if trains and not self._stage().send_weights else self.model.hex()
            content = json.dumps([model, kind, domains, ""])
        return hashlib.sha256(content.encode()).hexdigest()

    def _occasion(self, rows: Rows) -> Occasion:
        return Occasion(self._stage(), self.request.task, self.request.round, self.site.own_names(rows))

    def _stage(self) -> Stage:
        for stage in self.site.config.method.server.declared_stages:
            if stage.name == self.request.stage and is_protected(stage):
                return stage
        raise RefusalError(f"the stage {self.request.stage!a} is not declared, so it cannot be protected")
