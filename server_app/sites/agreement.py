"""From the reports of real sites to one roster, or to the reason why they do not fit together."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from fedshift.common.classes import agree_on_classes, arrival_tasks
from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import Agreement, match_domain
from fedshift.common.protocol.roster import Account, Member, Roster
from fedshift.common.protocol.site_messages import DomainReport, SiteReport
from fedshift.common.text import some

Held = dict[str, dict[str, DomainReport]]  # site -> the run's name for a domain -> what the site has of it


@dataclass(frozen=True)
class SiteRoles:
    """The part that a scenario gives each site."""

    domains: tuple[str, ...]
    held: Held
    members: list[Member]
    notes: list[str]
    target: str | None = None
    hold_out: str | None = None


def roster_of_sites(reports: dict[str, SiteReport], settings: Settings, roles: SiteRoles) -> Roster:
    domains = roles.domains
    held = roles.held
    target = roles.target
    notes = list(roles.notes)
    for name, parts in held.items():
        if name != target and (bare := [domain for domain, part in parts.items() if not part.labelled]):
            raise UserError(f"{name} has unlabelled images in '{bare[0]}'. Only the target of an adaptation run may.")
        if emptied := [
            domain
            for domain, part in parts.items()
            if part.cut and not part.train and roles.hold_out not in (name, domain)
        ]:
            raise UserError(
                f"{name} would have no image of '{emptied[0]}' left to train on. Hold out less, or leave it out."
            )
    unscored = [
        name
        for name, parts in held.items()
        if target in (None, name) and any(part.keeps_scores for part in parts.values())
    ]
    notes += [
        f"{name} keeps some or all of its scores to itself: its test images are of too few patients."
        for name in unscored
    ]
    classes = {name: {label for part in parts.values() for label in part.classes} for name, parts in held.items()}
    agreement = agree_on_classes(classes, target, settings)
    agreed = {name: {agreement.spellings[label] for label in labels} for name, labels in classes.items() if labels}
    for name, labels in agreed.items():
        others = set().union(*(agreed[other] for other in agreed if other != name))
        stands_apart = len(labels) > 1 and others and not labels & others
        if stands_apart and not (settings.classes or settings.init_from):
            raise UserError(
                f"{name} shares no class with the other sites: it has {', '.join(sorted(labels)[:5])}, and they have "
                f"{', '.join(sorted(others)[:5])}. Rename its class folders, or list all the classes in `classes`."
            )
        if name != target and (lacking := [label for label in agreement.classes if label not in labels]):
            notes.append(f"{name} has no images of: {some(lacking, 10)}")
    holders = Counter(
        label for name, labels in agreed.items() if name not in (target, roles.hold_out) for label in labels
    )
    cuts = {domain: [parts[domain].cut for parts in held.values() if domain in parts] for domain in domains}
    ungrouped = {domain for parts in held.values() for domain, part in parts.items() if not part.has_groups}
    by_image = {domain for parts in held.values() for domain, part in parts.items() if part.by_image}
    return Roster(
        class_tasks=_arrivals(roles, agreement, settings) if settings.growing_classes else (),
        held={name: tuple(parts) for name, parts in held.items()},
        domains=domains,
        classes=agreement.classes,
        target=target,
        hold_out=roles.hold_out,
        members=tuple(roles.members),
        fingerprint=_digest([reports[name].images for name in held]),
        cut={domain: _digest(parts) for domain, parts in cuts.items() if any(parts)},
        common_classes=tuple(name for name in agreement.classes if holders[name] >= settings.min_group),
        unscored=tuple(unscored),
        has_groups=any(part.has_groups for parts in held.values() for part in parts.values()),
        ungrouped=tuple(sorted(ungrouped)),
        by_image=tuple(sorted(by_image)),
        notes=(*agreement.notes, *notes),
        account=_account({name: reports[name] for name in held}),
    )


def _arrivals(roles: SiteRoles, agreement: Agreement, settings: Settings) -> tuple[int, ...]:
    by_domain: dict[str, set[str]] = {domain: set() for domain in roles.domains}
    for parts in roles.held.values():
        for domain, part in parts.items():
            by_domain[domain].update(agreement.spellings[label] for label in part.classes)
    return arrival_tasks(agreement.classes, roles.domains, by_domain, settings)


def _account(reports: dict[str, SiteReport]) -> Account:
    """Why a site passed a file over is in its own log."""
    counts = [f"{report.passed_over:,} at {name}" for name, report in reports.items() if report.passed_over]
    passed_over = f"Files that the sites passed over: {', '.join(counts)}. Their logs say why." if counts else ""
    return Account(passed_over=passed_over, lost=sum(report.lost for report in reports.values()))


def _digest(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def labelled_domains(reports: dict[str, SiteReport], settings: Settings) -> tuple[tuple[str, ...], Held]:
    """The run's domains in order, and what each site has of them. A site that has none is left out."""
    domains = _order(reports, settings)
    held = {name: _among(domains, name, report) for name, report in sorted(reports.items())}
    return domains, {name: parts for name, parts in held.items() if parts}


def sitting_out(reports: dict[str, SiteReport], held: Held) -> list[str]:
    return [f"{name} sits this run out: it has no labelled domain of it." for name in reports if name not in held]


def _order(reports: dict[str, SiteReport], settings: Settings) -> tuple[str, ...]:
    found: list[str] = []
    for name in sorted(name for report in reports.values() for name, part in report.domains.items() if part.classes):
        if not match_domain(name, found):
            found.append(name)
    new = [name for name in settings.domains or found if not match_domain(name, settings.earlier_domains)]
    if absent := [name for name in new if not match_domain(name, found)]:
        raise UserError(f"No site has labelled images of the domain '{absent[0]}'. {suggest(absent[0], found)}")
    if not new:
        raise UserError("No site has a labelled domain that is new to this run.")
    return (*settings.earlier_domains, *new)


def _among(domains: tuple[str, ...], site: str, report: SiteReport) -> dict[str, DomainReport]:
    matched = [(agreed, part) for name, part in report.domains.items() if (agreed := match_domain(name, domains))]
    if len(dict(matched)) < len(matched):
        raise UserError(f"{site} has one domain under two spellings: {', '.join(report.domains)}.")
    return dict(matched)
