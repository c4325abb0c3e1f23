"""A task for each domain, with clients sampled in every round."""

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError
from fedshift.common.evaluation.tally import Tally
from fedshift.common.method import Turn
from fedshift.common.protocol.roster import Member
from fedshift.common.protocol.site_messages import DomainReport, SiteReport, trained_on
from fedshift.common.results.results_file import Accuracy
from fedshift.common.scenarios.incremental import tasks_among
from fedshift.server_app.schedule import Schedule
from fedshift.server_app.sites.agreement import SiteRoles, labelled_domains, sitting_out


class IncrementalSchedule(Schedule):
    @staticmethod
    def assign_roles(reports: dict[str, SiteReport], settings: Settings) -> SiteRoles:
        sources = {name: report for name, report in reports.items() if report.role != "target"}
        domains, held = labelled_domains(sources, settings)
        members = [_member(name, parts, domains, settings) for name, parts in held.items()]
        for task, domain in enumerate(domains):
            if domain not in settings.earlier_domains and not any(member.arrived[task] for member in members):
                raise UserError(f"No site has training images of '{domain}'.")
        return SiteRoles(domains, held, members, sitting_out(reports, held))

    @property
    def tasks(self) -> tuple[str, ...]:
        return tasks_among(self.roster.domains, self.settings)

    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        present = [member.name for member in self.roster.members if member.train[turn.task]]
        arrived = {member.name: member.arrived[turn.task] for member in self.roster.members}
        arrivals = [name for name, images in arrived.items() if images]
        willing = [name for name in arrivals if arrived[name] >= self.settings.min_shard] or arrivals
        return {
            "sampled": self._draw(present, self.settings.clients_per_round, turn),
            "arrivals": arrivals,
            "sampled-arrivals": self._draw(willing, self.settings.clients_per_round, turn),
        }

    def detailed(self, accuracy: Accuracy, tallies: dict[str, Tally]) -> Accuracy:
        """A held-out domain is scored with those that are yet to come, but it never comes."""
        if (hold_out := self.settings.hold_out) is None:
            return accuracy
        sides = {"seen_accuracy": accuracy.pooled_accuracy, "unseen_accuracy": accuracy.ahead.get(hold_out)}
        ahead, untrained = (
            {name: figures[name] for name in self.tasks if name in figures}
            for figures in (accuracy.ahead, accuracy.untrained)
        )
        return accuracy.model_copy(update=sides | {"ahead": ahead, "untrained": untrained})

    def learnt_from(self, client: str, task: int) -> tuple[str, ...]:
        has_arrived = any(member.arrived[task] for member in self.roster.members if member.name == client)
        return (self.tasks[task],) if has_arrived else ()


def _member(name: str, parts: dict[str, DomainReport], domains: tuple[str, ...], settings: Settings) -> Member:
    new = {
        domain: part.train for domain, part in parts.items() if part.train and domain not in settings.earlier_domains
    }
    scored = tuple(sum(parts[d].scored for d in domains[: task + 1] if d in parts) for task in range(len(domains)))
    return Member(
        name=name,
        train=tuple(sum(new[domain] for domain in task) for task in trained_on(domains, new, settings.retain)),
        arrived=tuple(new.get(domain, 0) for domain in domains),
        scored=scored,
        ahead=tuple(scored[-1] - so_far for so_far in scored) if settings.score_ahead else (),
        calibration=sum(part.calibration for part in parts.values()),
    )
