"""`fedshift data`: checking a dataset, and downloading one."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from fedshift.common.errors import UserError, suggest
from fedshift.common.files import require_writable
from fedshift.launch.exits import reports_errors

app = typer.Typer(no_args_is_help=True, help="Check or download images.", rich_markup_mode=None)

_SHOWN = 10


@app.command()
@reports_errors
def check(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="Anything that --data takes.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every finding.")] = False,
    contact_sheet: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw samples of each class.")] = None,
) -> int:
    """Count images, and find missing classes, unreadable files and duplicates. Unreadable files give status 2."""
    from fedshift.datasets.check import Check

    if contact_sheet:
        require_writable(contact_sheet, "--contact-sheet")
    checked = Check(path.expanduser().resolve())
    report = checked.report()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if contact_sheet:
        checked.draw(contact_sheet)
    return 2 if report["unreadable"] else 0


def _show(report: dict[str, Any]) -> None:
    from rich.table import Table

    from fedshift.terminal import plain_console

    console, domains, table = plain_console(), report["domains"], Table(box=None)
    for name in ("class", *domains):
        table.add_column(name, justify="left" if name == "class" else "right", overflow="fold")
    for label in report["classes"]:
        table.add_row(label, *(str(domain["classes"].get(label, "-")) for domain in domains.values()))
    for key, title in (("unlabelled", "(no label)"), ("test", "(of these, test)"), ("images", "(all)")):
        if any(domain[key] for domain in domains.values()):
            table.add_row(title, *(str(domain[key]) for domain in domains.values()))
    console.print(table)

    def duplicates(kind: str) -> list[str]:
        return [" = ".join(group["paths"]) for group in report["duplicates"] if group[kind]]

    findings = {
        "Missing classes": [
            f"{n}: {', '.join(d['missing_classes'])}" for n, d in domains.items() if d["missing_classes"]
        ],
        "Class names": report["notes"],
        "Unreadable files": [f"{file['path']}: {file['reason']}" for file in report["unreadable"]],
        "Images in formats that are not read": report["passed_over"],
        "Duplicates across train and test": duplicates("across_splits"),
        "Duplicates across domains": duplicates("across_domains"),
        "Duplicates with different labels": duplicates("across_classes"),
    }
    for title, lines in findings.items():
        if lines:
            shown = lines if title == "Unreadable files" else lines[:_SHOWN]
            more = [f"and {len(lines) - len(shown)} more; see --json"] if len(lines) > len(shown) else []
            console.print("\n  ".join([f"\n{title} ({len(lines)}):", *shown, *more]), soft_wrap=True)
    if groups := len(report["duplicates"]):
        console.print(f"\nGroups of identical images: {groups}. A random test split can part such a group.")
    elif not any(findings.values()):
        console.print("\nNo problems found.")


@app.command()
@reports_errors
def download(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A name from the catalogue.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to put it; by default data/NAME.")] = None,
) -> None:
    """Fetch a dataset from its publisher or the hub, or say how to. Run it again to go on after a break."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    from fedshift.datasets.download import fetch
    from fedshift.datasets.publishers import PUBLICATIONS
    from fedshift.terminal import plain_console

    if name not in PUBLICATIONS:
        raise UserError(f"There is nothing to download under the name '{name}'. {suggest(name, PUBLICATIONS)}")
    publication, folder = PUBLICATIONS[name], out or Path("data", name)
    print(f"{name}\nCredit: {publication.credit}\nTerms: {publication.terms}\nBy using it you accept these terms.\n")
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    for remote in (remotes := publication.files()):
        with Progress(*columns, console=plain_console(), transient=True) as bar:
            task = bar.add_task(remote.name, total=None)
            fetch(remote, folder, lambda done, total: bar.update(task, completed=done, total=total))  # noqa: B023
        print(f"{remote.name}: {'checksum verified' if remote.checksum else 'complete; no checksum is published'}")
    if publication.by_hand:
        print(publication.by_hand.format(folder=shlex.quote(str(folder))))
    if remotes:
        print(f"\nTo train: fedshift run --dataset {name} --data {shlex.quote(str(folder))}")
