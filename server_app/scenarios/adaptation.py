"""One task, with stages for the sources and for the target."""

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.method import Turn
from fedshift.common.names import match_domain
from fedshift.common.protocol.roster import Member
from fedshift.common.protocol.site_messages import DomainReport, SiteReport
from fedshift.server_app.schedule import Schedule
from fedshift.server_app.sites.agreement import SiteRoles


class AdaptationSchedule(Schedule):
    @staticmethod
    def assign_roles(reports: dict[str, SiteReport], settings: Settings) -> SiteRoles:
        domains = settings.domains or tuple(sorted(reports))
        if unknown := [name for name in domains if name not in reports]:
            raise UserError(f"In adaptation each site is one domain, but no site is called '{unknown[0]}'.")
        target = _target({name: reports[name] for name in domains}, settings.target)
        held = {name: reports[name].domains for name in sorted(domains)}
        members = [_pooled(name, parts, name == target) for name, parts in held.items()]
        return SiteRoles(domains, held, members, [], target)

    @property
    def tasks(self) -> tuple[str, ...]:
        return (str(self.roster.target),)

    def audiences(self, turn: Turn) -> dict[str, list[str]]:
        sources = [member.name for member in self.roster.members if member.name != self.roster.target]
        return {"sources": sources, "one-source": self._draw(sources, 1, turn), "target": list(self.tasks)}


def _target(reports: dict[str, SiteReport], asked: str | None) -> str:
    """The site that is named, or holds the domain that is named; or else the one that must be the target."""
    bound = [n for n, r in reports.items() if r.role == "target" or not all(d.labelled for d in r.domains.values())]
    holders = [name for name, report in reports.items() if match_domain(asked or "", report.domains)]
    named = [asked] if asked in reports else holders
    chosen = bound if asked is None else named
    if len(reports) < 2:
        raise UserError("Adaptation needs a target site and at least one source site.")
    if len(chosen) != 1:
        raise UserError(f"Name one site with --target. {suggest(asked or '', reports)}")
    if reports[chosen[0]].role == "source":
        raise UserError(f"{chosen[0]} takes part only as a source, so it cannot be the target.")
    if others := [name for name in bound if name != chosen[0]]:
        raise UserError(f"{others[0]} can only be a target, and the target is {chosen[0]}. Leave it out with --sites.")
    return chosen[0]


def _pooled(name: str, parts: dict[str, DomainReport], is_target: bool) -> Member:
    train = sum(part.train for part in parts.values())
    scored = sum(part.scored for part in parts.values())
    calibration = 0
    if not is_target:
        scored = 0
        calibration = sum(part.calibration for part in parts.values())
        train -= sum(part.spared for part in parts.values())
    if train < 2:
        raise UserError(f"{name} has {train} training images; it needs 2 or more.")
    return Member(name=name, train=(train,), arrived=(train,), scored=(scored,), calibration=calibration)
