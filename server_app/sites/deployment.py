"""Real sites: one SuperNode each, known by the name under which the operator registered its key."""

import json
import math
import os
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from pydantic import ValidationError

from fedshift.common.errors import RunError, UserError
from fedshift.common.flower.signing import sign
from fedshift.common.privacy.keys import read_server_key
from fedshift.common.privacy.plan import MaskingPlan
from fedshift.common.protocol.enrolment import Enrolment
from fedshift.common.protocol.records import Tensors
from fedshift.common.protocol.roster import Roster
from fedshift.common.protocol.site_messages import SIGNING_KEY_VARIABLE, RunPlan, SiteReport, Software
from fedshift.common.storage.run_folder import RunFolder
from fedshift.server_app.messaging.exchange import Exchange, Fault, exchange, no_fault
from fedshift.server_app.messaging.federation import NODE_WAIT, Federation
from fedshift.server_app.scenarios import SCHEDULES
from fedshift.server_app.sites.agreement import roster_of_sites
from fedshift.server_app.sites.monitor import SiteMonitor, latest_heartbeat
from fedshift.server_app.sites.supernodes import sites_online

_STEPS = {
    "query": "agreeing the run with the sites",
    "evaluate": "scoring",
    "evaluate.counts": "scoring the final model",
    "evaluate.heads": "fitting the sites' own heads",
    "evaluate.study": "comparing the models",
    "evaluate.summary": "summing up the sites' features",
    "evaluate.evidence": "gathering the target's evidence",
    "query.secure": "a step of a masked sum",
    "query.deliver": "delivering the model",
}


class Deployment(Federation):
    poll = 0.1
    attempts = 3
    in_flight = 256
    scores_need_all, has_real_sites = False, True

    def ask_before_the_run(self, about: str) -> list[Message]:
        self.preamble["software"] = Software.own().model_dump_json()
        return list(self._ask_all(self.job.config.settings.sites, no_fault, about=about).values())

    def greet(self) -> Roster:
        config = self.job.config
        stored = RunFolder(self.job.out).enrolment
        self.preamble["software"] = Software.own().model_dump_json()
        if self.job.resume and stored.exists():
            self.enrolment = Enrolment.read(stored)
            self.allow_restart(list(self.enrolment.reports))
        else:
            earlier = RunFolder(Path(config.settings.init_from or "")).enrolment
            stem = re.sub(r"[^A-Za-z0-9]+", "-", self.job.out.name).strip("-")[:60] or "run"
            self.enrolment = Enrolment(
                run=f"{stem}-{secrets.token_hex(4)}",
                earlier_run=Enrolment.read(earlier).run if config.settings.init_from and earlier.exists() else None,
                reports=self._reports(),
            )
        roles = SCHEDULES[config.scenario.name].assign_roles(self.enrolment.reports, config.settings)
        self.roster = roster_of_sites(self.enrolment.reports, config.settings, roles)
        self.run_name = self.enrolment.run
        self.preamble["settings"] = json.dumps(config.completed_by(self.roster).as_table())
        return self.roster

    def announce(self, plan: MaskingPlan, lines: list[str]) -> None:
        """A resumed run goes on although a site is down. That site learns the plan from its next message."""
        images = {member.name: self.enrolment.reports[member.name].images for member in self.roster.members}
        known = self.enrolment.model_dump(include={"run", "earlier_run"})
        known |= self.roster.model_dump(include={"classes", "common_classes"})
        self.preamble["run-plan"] = RunPlan(**known, images=images, plan=plan).model_dump_json()
        for line in lines:
            self.observer.say(line)
        if not self.job.resume:
            self._ask_all(list(images), no_fault, describe=False)

    def check_backbone(self, frozen: str) -> None:
        if other := [name for name, report in self.enrolment.reports.items() if report.frozen != frozen]:
            raise UserError(f"The backbone's weights at {', '.join(other)} differ from the server's.")

    def begin(self, folder: RunFolder) -> None:
        self.enrolment.write(folder.enrolment)
        self.observer.say(f"The sites know this run as {self.enrolment.run}.")
        ours = Software.own().version
        if others := [f"{name} runs {version}" for name, version in self._versions().items() if version != ours]:
            self.observer.warn(f"The server runs fedshift {ours}, but {', '.join(others)}.")
        else:
            self.observer.say(f"The server and every site run fedshift {ours}.")

    def facts(self) -> dict[str, Any]:
        return {"server_version": Software.own().version, "site_versions": self._versions()}

    def exchange(self, messages: Iterable[Message], fault: Fault = no_fault) -> Exchange:
        if not (messages := list(messages)):
            return Exchange()
        orders: list[Any] = [message.content["config"] for message in messages]
        step = _STEPS.get(messages[0].metadata.message_type) or f"stage '{orders[0]['stage']}'"
        monitor = SiteMonitor(self.observer, step, [str(order["client"]) for order in orders], self.timeout)
        if self._signing_key:
            for message in messages:
                sign(message, self._signing_key)
        result = exchange(self.grid, messages, fault, replace(self.pace, timeout=math.inf), monitor.look)
        self.observer.waiting("the server is working", time.time(), {})
        return result

    def assign(self, clients: Sequence[str], needed: int) -> dict[str, int]:
        return self._await(clients, needed, self.timeout)

    def allow_restart(self, clients: Sequence[str]) -> None:
        self._await(clients, len(clients), min(self.timeout, NODE_WAIT))

    def deliver(self, weights: Tensors, order: dict[str, Any], has_local_weights: bool) -> Exchange:
        names = [member.name for member in self.roster.members]
        target = self.roster.target
        result = Exchange()
        waiting = names
        for _ in range(self.attempts):
            self.assign([name for name in names if name == target], 1)
            result = result.then(self.exchange(self.deliveries(self.assign(waiting, 0), weights, order)))
            waiting = [name for name in names if name not in result.replies]
            result.dropped = dict.fromkeys(waiting, "it is offline") | result.dropped
            if target not in waiting:
                return result
        raise RunError(f"The target did not receive its model. Use --resume to send it again.\n{result.explain()}")

    @cached_property
    def _signing_key(self) -> ec.EllipticCurvePrivateKey | None:
        return read_server_key(Path(os.environ[SIGNING_KEY_VARIABLE])) if SIGNING_KEY_VARIABLE in os.environ else None

    def _versions(self) -> dict[str, str]:
        """A site may have been upgraded since its report."""
        versions = {}
        for name, report in self.enrolment.reports.items():
            latest = latest_heartbeat(name)
            versions[name] = latest[0].version if latest else report.version
        return versions

    def _reports(self) -> dict[str, SiteReport]:
        if not (expected := self.job.config.settings.sites):
            raise UserError("Name the sites that take part: --set sites=a,b,c.")
        return {name: _report(reply) for name, reply in self._ask_all(expected, _report_fault).items()}

    def _ask_all(self, expected: Sequence[str], fault: Fault, **more: Any) -> dict[str, Message]:
        patience = min(self.timeout, NODE_WAIT)
        nodes = self._await(expected, len(expected), patience)
        if absent := [name for name in expected if name not in nodes]:
            raise RunError(
                f"{', '.join(absent)} did not connect within {patience:g} s. A run begins with all its sites; "
                f"to do without, use --sites {','.join(nodes) or 'a,b'}."
            )
        answered = self.exchange((self.query(name, node, **more) for name, node in nodes.items()), fault)
        if left_out := [name for name in expected if name not in answered.replies]:
            text = f"{', '.join(left_out)} cannot take part.\n{answered.explain()}"
            raise UserError(text) if answered.refused else RunError(text)
        return answered.replies

    def _await(self, names: Sequence[str], needed: int, patience: float) -> dict[str, int]:
        deadline = time.monotonic() + patience
        began = time.time()
        said = False
        while True:
            online = sites_online(self.grid)
            reached = {name: online[name] for name in names if name in online}
            if len(reached) >= min(needed, len(names)) or time.monotonic() > deadline:
                return reached
            absent = [name for name in names if name not in online]
            if not said:
                self.observer.say(f"Waiting up to {patience:g} s for {', '.join(absent)}.")
            self.observer.waiting("waiting for sites", began, dict.fromkeys(absent, "is offline"))
            said = True
            time.sleep(min(1.0, patience))


def _report(reply: Message) -> SiteReport:
    return SiteReport.model_validate_json(str(reply.content["config"]["report"]))


def _report_fault(name: str, reply: Message) -> str | None:
    try:
        report = _report(reply)
    except (KeyError, ValidationError):
        return "its report cannot be read; it may run another version of fedshift"
    if conflict := report.conflict_with_server(Software.own()):
        return conflict
    return None if report.name == name else f"its key is registered as {name}, but it calls itself {report.name}"
