"""`fedshift data`: checking a dataset, and downloading one."""

import json
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from fedshift.commands import options
from fedshift.common.errors import UserError, suggest
from fedshift.common.storage.files import Output
from fedshift.common.text import listed, shown_lines, some
from fedshift.datasets.reading import file_types
from fedshift.launch.exits import reports_errors

app = typer.Typer(no_args_is_help=True, help="Check or download images.", rich_markup_mode=None)

_TOTALS = {
    "unlabelled": "(no label)",
    "images": "(all)",
    "validation": "(of these, validation)",
    "test": "(of these, test)",
    "groups": "(groups)",
}
_WORTH_LISTING = set(file_types.LOSSES) - {file_types.UNREADABLE}


@app.command()
@reports_errors
def check(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="Anything that --data takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every finding.")] = False,
    contact_sheet: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw samples of each class.")] = None,
    method: options.Method = None,
    scenario: options.Scenario = None,
    domains: options.Domains = None,
    target: Annotated[str | None, options.text("DOMAIN", "With --method: the target of an adaptation run.")] = None,
    assignments: options.Assignments = None,
) -> int:
    """Show how the data is read, and find faults in it. The status is 2 if a run would refuse it."""
    from fedshift.common.config.resolve import resolve
    from fedshift.datasets.audit.contact_sheet import is_sheet
    from fedshift.datasets.audit.data_check import Check
    from fedshift.strategies import find_method

    sheet = Output(contact_sheet, "--contact-sheet", is_sheet) if contact_sheet else None
    request = options.request_of(
        None, assignments, None, False, data=str(path), method=method, scenario=scenario, domains=domains, target=target
    )
    config = resolve(request, find_method)
    chose_scenario = any(request.get(key) for key in ("method", "scenario", "hold-out"))
    checked = Check(config.settings, chose_scenario, chose_clients=request.get("clients") is not None)
    report = checked.report()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, checked.dataset.passed_over.describe())
    if sheet:
        sheet.write(checked.draw(sheet.path))
    return 2 if report["refusal"] else 0


def _show(report: dict[str, Any], passed_over: str) -> None:
    from fedshift.terminal import plain_console, print_table

    console = plain_console()
    domains = report["domains"]

    def say(text: str) -> None:
        console.print(shown_lines(text), soft_wrap=True)

    say(f"{report['reading']}\n{passed_over}".strip() + "\n")
    lines = [["class", *domains]]
    for label in report["classes"]:
        lines.append([label, *(str(domain["classes"].get(label, "-")) for domain in domains.values())])
    for key, title in _TOTALS.items():
        if any(domain[key] for domain in domains.values()):
            lines.append([title, *(str(domain[key]) for domain in domains.values())])
    print_table(console, lines)
    for split in ("train", "validation", "test"):
        counts = [domain["by_split"].get(split, {}) for domain in domains.values()]
        if any(counts) and any(domain["validation"] or domain["test"] for domain in domains.values()):
            say("")
            rows = [[label, *(str(each.get(label, "-")) for each in counts)] for label in report["classes"]]
            print_table(console, [[split, *domains], *rows])

    findings = {title: lines for title, lines in _findings(report).items() if lines}
    for title, found in findings.items():
        say(listed(f"\n{title} ({len(found)}):", found))
    if any(len(found) > 10 for found in findings.values()):
        say("\n--json lists them all.")
    if groups := len(report["duplicates"]):
        say(f"\nSets of identical images: {groups}. A random test split can part such a set.")
    if report["refusal"]:
        say(f"\nA run would refuse this data. {report['refusal']}")
    elif not (groups or findings):
        say("\nNo problems found in the data.")
    for advice in report["advice"]:
        say(f"\nNote: {advice}")


def _findings(report: dict[str, Any]) -> dict[str, list[str]]:
    def duplicates(kind: str) -> list[str]:
        return [" = ".join(group["paths"]) for group in report["duplicates"] if group[kind]]

    def with_reasons(key: str) -> list[str]:
        return [f"{file['path']}: {file['reason']}" for file in report[key]]

    missing = {name: domain["missing_classes"] for name, domain in report["domains"].items()}
    return {
        "Missing classes": [f"{name}: {some(labels, 20)}" for name, labels in missing.items() if labels],
        "Warnings": report["notes"],
        "Unreadable files": with_reasons("unreadable"),
        **{f"Passed over: {reason}": paths for reason, paths in report["not_used"].items() if reason in _WORTH_LISTING},
        "Probably not samples": with_reasons("non_samples"),
        "Duplicates across splits": duplicates("across_splits"),
        "Near-duplicates across splits": [" ≈ ".join(pair) for pair in report["near_duplicates"]],
        "Groups across splits": [f"{each['domain']}: {each['group']}" for each in report["crossing_groups"]],
        "Duplicates across domains": duplicates("across_domains"),
        "Duplicates with different labels": duplicates("across_classes"),
    }


@app.command()
@reports_errors
def demo(out: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Write the demo's images as <domain>/<class>/<image> folders, to try the other commands on."""
    from fedshift.datasets.catalogue.demo import demo_folder

    if out.exists():
        raise UserError(f"{out} exists. Name a new folder.")
    shutil.copytree(demo_folder(), out)
    print(f"Wrote the domains {some(sorted(path.name for path in out.iterdir()))} to {out}")


@app.command()
@reports_errors
def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name from the catalogue.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put it; by default data/NAME.")] = None,
) -> None:
    """Fetch a dataset from its publisher or the hub, or say how to. Run it again to go on after a break."""
    from fedshift.datasets.catalogue.download import fetch
    from fedshift.datasets.catalogue.publishers import PUBLICATIONS

    if name not in PUBLICATIONS:
        raise UserError(f"There is nothing to download under the name '{name}'. {suggest(name, PUBLICATIONS)}")
    publication = PUBLICATIONS[name]
    folder = out or Path("data", name)
    print(f"{name}\nCredit: {publication.credit}\nTerms: {publication.terms}\nBy using it you accept these terms.\n")
    remotes = publication.files()
    for remote in remotes:
        fetch(remote, folder)
        print(f"{remote.name}: {'checksum verified' if remote.checksum else 'complete; no checksum is published'}")
    if publication.by_hand:
        print(publication.by_hand.format(folder=shlex.quote(str(folder))))
    if remotes:
        print(f"\nTo train: fedshift run --dataset {name} --data {shlex.quote(str(folder))}")
