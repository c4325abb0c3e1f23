"""Taking a site or a domain out of a closed-form run. docs/guides/lifecycle.md says what that can and cannot undo."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from fedshift.common.config.config import Config
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Replies, Server
from fedshift.common.method.server import can_withdraw
from fedshift.common.names import match_domain
from fedshift.common.protocol.enrolment import Enrolment
from fedshift.common.protocol.records import Tensors, mismatch
from fedshift.common.results.history import Event
from fedshift.common.results.results_file import load_results, read_results, write_results
from fedshift.common.results.trained_images import load_trained, save_trained
from fedshift.common.storage.model_file import ModelHeader, load_model, save_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_groups, save_groups, save_tensors
from fedshift.common.text import some
from fedshift.common.version import VERSION
from fedshift.model.retraining import retraining
from fedshift.report.model_record import ModelRecord
from fedshift.server_app.aggregation.contributions import Contribution
from fedshift.server_app.checkpoint import Progress, load_checkpoint, save_checkpoint
from fedshift.strategies import find_method

Sums = dict[str, Tensors]

_LASTING = {"status", "method", "scenario", "dataset", "preset", "backbone", "seed", "hold_out", "privacy"}


def withdraw(run: Path, asked: str, out: Path, own_sums: Path | None = None) -> list[str]:
    """Return what the user should know of the new model. `own_sums` is a folder from the leaving site."""
    source = RunFolder(run.absolute())
    folder = RunFolder(out.absolute())
    if load_results(run).status != "completed":
        raise UserError(f"The run in {run} has not finished. Continue it with --resume first.")
    if not source.checkpoint.exists():
        raise UserError(f"{run} has no checkpoint. Withdraw from the run that trained this model, and adapt again.")
    folder.require_unused()
    record = ModelRecord.of(source.path)
    if (name := match_domain(asked, [*record.domains, *record.sites])) is None:
        raise UserError(
            f"The model has no domain or site '{asked}'. {suggest(asked, {*record.domains, *record.sites})}"
        )
    if [name] in (record.domains, record.sites):
        raise UserError(f"{name} is all that the model has learnt from. Delete the run instead.")
    config = config_of_run(source.path, find_method)
    return _Withdrawal(source, folder, config, record, name, own_sums).carry_out()


@dataclass
class _Withdrawal:
    source: RunFolder
    folder: RunFolder
    config: Config
    record: ModelRecord
    name: str  # of a real site, which stands for all its domains, or else of a domain
    own_sums: Path | None

    def carry_out(self) -> list[str]:
        if not can_withdraw(self.config.method.server):
            raise self._refusal(f"{self.config.method.name} mixes every site into all its weights")
        progress, weights, state = load_checkpoint(self.source.checkpoint)
        touched = [] if self.name == self.config.settings.target else self._leaving(progress.contributions)
        staying = [(part, self._sums_of(part)) for part in progress.contributions if part not in touched]
        leaving = []
        for part in touched:
            theirs, *rest = (
                self._parted(part) if part.own_file and self.name in part.sites else [(part, self._sums_of(part))]
            )
            leaving.append(theirs)
            staying += rest
        header = load_model(self.source.model)[1]
        setup, _, model = self.config.build(header.classes, header.architecture)
        server = self.config.method.server(setup, model)
        server.weights, server.state = weights, state
        kept = server.withdraw([(Replies(sums, [], part.noise), part.classes) for part, sums in leaving])

        classes = tuple(header.classes[place] for place in kept)
        lost_classes = [name for name in header.classes if name not in classes]
        event = self._event([part for part, _ in leaving], [part for part, _ in staying], lost_classes)
        with self.folder.written_whole():
            self._save_state(server, progress, staying, event)
            save_model(
                self.folder.model, server.weights, ModelHeader(classes=classes, architecture=header.architecture)
            )
            self._save_description(event, classes, kept)
        return self._remarks(event, header)

    def _leaving(self, contributions: list[Contribution]) -> list[Contribution]:
        is_site = self.name in self.record.sites
        leaving = [part for part in contributions if self.name in (part.sites if is_site else part.domains)]
        runs = [event for event in self.record.history if self.name in (event.sites if is_site else event.domains)]
        kept = {domain for part in contributions for domain in part.domains}
        is_whole = bool(leaving) and all(kept & set(run.domains) for run in runs)
        is_in_a_shared_sum = is_site and any(len(part.sites) > 1 and not part.own_file for part in leaving)
        was_masked = any(run.privacy.get("secure_aggregation") for run in runs)
        if is_in_a_shared_sum or (was_masked and not is_whole):
            raise self._refusal(
                f"Under secure aggregation the server never learnt the sums of {self.name}. A model without them, "
                "beside this one, would reveal them, so real sites help to make it only if that site consents"
            )
        if not (leaving and (is_whole or self.name in self.config.settings.domains)):
            raise self._refusal(f"This run has not kept the sums of {self.name}, or it sent none")
        if not is_site and (shared := [part for part in leaving if part.own_file and len(part.domains) > 1]):
            raise self._refusal(f"{some(shared[0].sites)} sent one masked sum, so only a whole site can leave it")
        if not is_site and (mixed := [part for part in leaving if len(part.domains) > 1]):
            sender = some(mixed[0].sites) or "One client"
            raise self._refusal(f"{sender} sent {some(mixed[0].domains)} as one sum, so only it can leave")
        return leaving

    def _refusal(self, reason: str) -> UserError:
        advice = retraining(self.source, self.config.settings, self.name, self.folder.path)
        return UserError(f"{reason}. The model must be retrained without {self.name}{advice}")

    def _sums_of(self, part: Contribution) -> Sums:
        return load_groups(self.source.contributions / part.file)[0]

    def _parted(self, part: Contribution) -> list[tuple[Contribution, Sums]]:
        """The leaving site's own part of a masked sum, and then the others' total."""
        others = {site: domains for site, domains in part.held.items() if site != self.name}
        if len(others) < 2:
            raise self._refusal(f"What is left of the masked sum would be the own sums of {some(others)}")
        if part.noise and len(others) < part.sharers:
            raise self._refusal("What is left of the masked sum would have too little noise for the run's epsilon")
        total = self._sums_of(part)
        own = self._handed_over(part, total)
        rest = {record: {name: t - own[record][name] for name, t in total[record].items()} for record in total}

        def share(held: dict[str, tuple[str, ...]]) -> Contribution:
            domains = tuple(dict.fromkeys(name for names in held.values() for name in names))
            noise = part.noise * (len(held) / len(part.held)) ** 0.5
            return part.model_copy(update={"sites": tuple(held), "held": held, "domains": domains, "noise": noise})

        return [(share({self.name: part.held[self.name]}), own), (share(others), rest)]

    def _handed_over(self, part: Contribution, total: Sums) -> Sums:
        if self.own_sums is None:
            raise UserError(
                f"Under secure aggregation the server never learnt the sums of {self.name}. Ask its administrator for "
                f"the folder runs/{Enrolment.read(self.source.enrolment).run}/contributions of its state, and give "
                "that to --sums. Handing it over reveals those sums."
            )
        own, header = load_groups(self.own_sums / part.own_file)
        if header.get("site") != self.name or any(mismatch(own.get(name, {}), total[name]) for name in total):
            raise UserError(f"{self.own_sums / part.own_file} does not hold the sums of {self.name}.")
        return own

    def _event(self, leaving: list[Contribution], staying: list[Contribution], classes: list[str]) -> Event:
        """A target goes too: its adaptation began from the sums that have changed."""
        named = {self.name, self.config.settings.target}
        gone = named | {name for part in leaving for name in (*part.domains, *part.sites)}
        domains = gone - {name for part in staying for name in part.domains}
        sites = gone - {name for part in staying for name in part.sites}
        return Event(
            action="withdrew",
            run=self.folder.path.name,
            method=self.config.method.name,
            versions=[VERSION],
            domains=[name for name in self.record.domains if name in domains],
            sites=[name for name in self.record.sites if name in sites],
            classes=classes,
        )

    def _save_state(
        self, server: Server, progress: Progress, staying: list[tuple[Contribution, Sums]], event: Event
    ) -> None:
        """All that a later withdrawal or `--init-from` needs, and nothing that the leaver has had a part in."""
        source, folder = self.source, self.folder
        folder.contributions.mkdir()
        for part, sums in staying:
            save_groups(folder.contributions / part.file, sums)
        if source.frozen.exists():
            shutil.copyfile(source.frozen, folder.frozen)
        if source.trained.exists():
            trained = load_trained(source.trained)
            save_trained(folder.trained, {name: trained[name] for name in trained.keys() - set(event.domains)})
        if source.enrolment.exists():
            enrolment = Enrolment.read(source.enrolment)
            enrolment.reports = {name: report for name, report in enrolment.reports.items() if name not in event.sites}
            enrolment.write(folder.enrolment)
        if summary := server.summary_of_features():
            save_tensors(folder.summary, summary)
        cut = {name: value for name, value in progress.cut.items() if name not in event.domains}
        carried = progress.model_dump(include={"method", "frozen", "earlier_rounds", "rounds"})
        save_checkpoint(
            folder.checkpoint,
            server,
            Progress(**carried, images="", cut=cut, contributions=[part for part, _ in staying]),
        )

    def _save_description(self, event: Event, classes: tuple[str, ...], kept: list[int]) -> None:
        settings = self.config.settings
        earlier = read_results(self.source.path)
        domains = [name for name in settings.domains if name not in event.domains]
        results = {key: earlier[key] for key in earlier.keys() & _LASTING} | {"domains": domains, "classes": classes}
        results["history"] = [each.model_dump() for each in (*self.record.history, event)]
        write_results(self.folder.path, dict(sorted(results.items())))

        awaited = settings.awaited(len(settings.domains) - 1)
        class_tasks = [len(domains) if awaited[place] else 0 for place in kept] if any(awaited) else []
        changes = {
            "domains": tuple(domains),
            "sites": tuple(name for name in settings.sites if name not in event.sites),
            "class_tasks": tuple(class_tasks),
            "init_from": None,
            "earlier_domains": (),
            "earlier_classes": (),
        }
        self.folder.write_config(replace(self.config, settings=settings.model_copy(update=changes)).as_table())

    def _remarks(self, event: Event, header: ModelHeader) -> list[str]:
        lines = [f"The model in {self.folder.path} is that of the sums without {self.name}."]
        if event.classes:
            lines.append(f"These classes had no other images, and are gone: {some(event.classes)}.")
        target = self.config.settings.target
        if target in event.domains and target != self.name:
            lines.append(f"It is the sources' own head. {target} must adapt it again, with `fedshift adapt`.")
        if self.config.settings.site_heads:
            lines.append(f"The sites' heads held {self.name}'s sums too. `fedshift adapt --labelled` fits new ones.")
        if header.calibration:
            lines.append(f"It has no calibration or threshold, since images of {self.name} may have gone into those.")
        if self.config.settings.epsilon:
            lines.append("It is made from sums that were already released, so it spends no privacy budget.")
        return [
            *lines,
            "It has no scores yet; `fedshift evaluate` gives them.",
            f"{self.source.path} still holds what {self.name} sent, and so does every model that was handed out. "
            "Together with the new model, those reveal its sums. Delete or replace them.",
        ]
