"""One task, in which every client that has training images takes part, unless clients are sampled."""

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.tally import Tally
from fedshift.common.method import Turn
from fedshift.common.names import match_domain
from fedshift.common.protocol.roster import Member
from fedshift.common.protocol.site_messages import DomainReport, SiteReport
from fedshift.common.results.results_file import Accuracy
from fedshift.common.scenarios.cross_silo import TASK, is_held_out
from fedshift.server_app.schedule import Schedule
from fedshift.server_app.sites.agreement import SiteRoles, labelled_domains, sitting_out


class CrossSiloSchedule(Schedule):
    @staticmethod
    def assign_roles(reports: dict[str, SiteReport], settings: Settings) -> SiteRoles:
        """A site whose labels must never train a model can still be held out."""
        willing = {n: report for n, report in reports.items() if report.role != "target" or is_held_out(settings, n, n)}
        domains, held = labelled_domains(willing, settings)
        hold_out = settings.hold_out and match_domain(settings.hold_out, [*held, *domains])
        if settings.hold_out and not hold_out:
            hint = suggest(settings.hold_out, {*reports, *domains})
            raise UserError(f"There is no site or domain '{settings.hold_out}' to hold out. {hint}")
        members = [_member(name, parts) for name, parts in held.items()]
        if not any(member.train[0] for member in members):
            raise UserError("No site has images to train on.")
        return SiteRoles(domains, held, members, sitting_out(reports, held), hold_out=hold_out)

    @property
    def tasks(self) -> tuple[str, ...]:
        return (TASK,)

    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        training = [member.name for member in self.roster.members if member.train[0]]
        drawn = set(self._draw(training, self.settings.clients_per_round, turn))
        sampled = [name for name in training if name in drawn]
        return {"sampled": sampled, "arrivals": training, "sampled-arrivals": sampled}

    def learnt_from(self, client: str, task: int) -> tuple[str, ...]:
        return self.roster.held.get(client) or next(m.domains for m in self.roster.members if m.name == client)

    def detailed(self, accuracy: Accuracy, tallies: dict[str, Tally]) -> Accuracy:
        if self.settings.hold_out is None:
            return accuracy
        sides = Tally()
        for site, tally in tallies.items():
            for domain, total in tally.total.items():
                is_unseen = is_held_out(self.settings, site if self.settings.deployed else domain, domain)
                side = "unseen_accuracy" if is_unseen else "seen_accuracy"
                sides.correct[side] += tally.correct[domain]
                sides.total[side] += total
        return accuracy.model_copy(update={side: 100 * sides.correct[side] / n for side, n in sides.total.items()})


def _member(name: str, parts: dict[str, DomainReport]) -> Member:
    train = sum(part.train for part in parts.values())
    scored = sum(part.scored for part in parts.values())
    if train == 1:
        raise UserError(f"{name} has 1 training image; it needs 2 or more.")
    calibration = sum(part.calibration for part in parts.values())
    return Member(name=name, train=(train,), arrived=(train,), scored=(scored,), calibration=calibration)
