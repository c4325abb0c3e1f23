"""From the reports of real sites to one roster, or to the reason why they do not fit together."""

import hashlib

from fedshift.common.config.settings import Scenario, Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import agree, check_classes, match_domain
from fedshift.common.roster import Account, Member, Roster
from fedshift.common.sites import DomainReport, SiteReport, trained_on

Held = dict[str, dict[str, DomainReport]]  # site -> the run's name for a domain -> what the site has of it


def roster_of_sites(reports: dict[str, SiteReport], settings: Settings, scenario: Scenario) -> Roster:
    notes: list[str] = []
    if scenario == "adaptation":
        domains = settings.domains or tuple(sorted(reports))
        if unknown := [name for name in domains if name not in reports]:
            raise UserError(f"In adaptation each site is one domain, but no site is called '{unknown[0]}'.")
        target: str | None = _target({name: reports[name] for name in domains}, settings.target)
        held = {name: reports[name].domains for name in sorted(domains)}
        members = [_pooled(name, parts, name == target) for name, parts in held.items()]
    else:
        sources = {name: report for name, report in reports.items() if report.role != "target"}
        target, domains = None, _order(sources, settings)
        held = {name: _among(domains, name, report) for name, report in sorted(sources.items())}
        held = {name: parts for name, parts in held.items() if parts}
        members = [_member(name, parts, domains, settings) for name, parts in held.items()]
        notes += [f"{name} sits this run out: it has no labelled domain of it." for name in reports if name not in held]
        for task, domain in enumerate(domains):
            if domain not in settings.earlier_domains and not any(member.arrived[task] for member in members):
                raise UserError(f"No site has training images of '{domain}'.")

    for name, parts in held.items():
        if name != target and (bare := [domain for domain, part in parts.items() if not part.labelled]):
            raise UserError(f"{name} has unlabelled images in '{bare[0]}'. Only the target of an adaptation run may.")
    classes = {name: {label for part in parts.values() for label in part.classes} for name, parts in held.items()}
    agreement = agree(classes, target, settings.earlier_classes or settings.classes, settings.reading)
    check_classes(agreement, classes, target, settings.classes)
    agreed = {name: {agreement.spellings[label] for label in labels} for name, labels in classes.items() if labels}
    for name, labels in agreed.items():
        others = set().union(*(agreed[other] for other in agreed if other != name))
        if (
            labels
            and others
            and not labels & others
            and len(labels) > 1
            and not (settings.classes or settings.init_from)
        ):
            raise UserError(
                f"{name} shares no class with the other sites: it has {', '.join(sorted(labels)[:5])}, and they have "
                f"{', '.join(sorted(others)[:5])}. Rename its class folders, or list all the classes in `classes`."
            )
        if name != target and (lacking := [label for label in agreement.classes if label not in labels]):
            notes.append(f"{name} has no images of: {', '.join(lacking[:10])}{', …' * (len(lacking) > 10)}")
    cuts = {domain: [parts[domain].cut for parts in held.values() if domain in parts] for domain in domains}
    return Roster(
        domains=domains,
        classes=agreement.classes,
        target=target,
        members=tuple(members),
        fingerprint=_digest([reports[name].images for name in held]),
        cut={domain: _digest(parts) for domain, parts in cuts.items() if any(parts)},
        notes=(*agreement.notes, *notes),
        account=_account({name: reports[name] for name in held}),
    )


def _account(reports: dict[str, SiteReport]) -> Account:
    """Why a site passed a file over is in its own log."""
    counts = [f"{report.passed_over:,} at {name}" for name, report in reports.items() if report.passed_over]
    passed_over = f"Files that the sites passed over: {', '.join(counts)}. Their logs say why." if counts else ""
    return Account(passed_over=passed_over, lost=sum(report.lost for report in reports.values()))


def _digest(parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _target(reports: dict[str, SiteReport], asked: str | None) -> str:
    """The site that is named, or holds the domain that is named; or else the one that must be the target."""
    bound = [n for n, r in reports.items() if r.role == "target" or not all(d.labelled for d in r.domains.values())]
    holders = [name for name, report in reports.items() if match_domain(asked or "", report.domains)]
    chosen = bound if asked is None else [asked] if asked in reports else holders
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
    train, scored = sum(part.train for part in parts.values()), sum(part.scored for part in parts.values())
    if train < 2:
        raise UserError(f"{name} has {train} training images; it needs 2 or more.")
    return Member(name=name, train=(train,), arrived=(train,), scored=(scored * is_target,))


def _order(reports: dict[str, SiteReport], settings: Settings) -> tuple[str, ...]:
    found: list[str] = []
    for name in sorted(name for report in reports.values() for name, part in report.domains.items() if part.classes):
        found += [] if match_domain(name, found) else [name]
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


def _member(name: str, parts: dict[str, DomainReport], domains: tuple[str, ...], settings: Settings) -> Member:
    new = {
        domain: part.train for domain, part in parts.items() if part.train and domain not in settings.earlier_domains
    }
    return Member(
        name=name,
        train=tuple(sum(new[domain] for domain in task) for task in trained_on(domains, new, settings.retain)),
        arrived=tuple(new.get(domain, 0) for domain in domains),
        scored=tuple(sum(parts[d].scored for d in domains[: task + 1] if d in parts) for task in range(len(domains))),
    )
