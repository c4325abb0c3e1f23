"""`fedshift deploy`: real sites on separate machines."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedshift.commands import options, study
from fedshift.commands.options import text
from fedshift.common.text import shown
from fedshift.launch.exits import interrupt_on_signals, reports_errors

app = typer.Typer(no_args_is_help=True, help="Run on real sites, on separate machines.", rich_markup_mode=None)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The deployment's folder.")]
Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="This machine's bundle.")]
Site = Annotated[str, typer.Argument(metavar="SITE")]
State = Annotated[Path, text("DIR", "Where this machine keeps its state.")]
SiteData = Annotated[Path, text("PATH", "This site's images.")]
ServerBundle = Annotated[Path, typer.Option(metavar="DIR", envvar="FEDSHIFT_BUNDLE", help="The server's bundle.")]
_COPY = "A running server follows its bundle. If it has a copy, copy server/ over again."


@app.callback()
def _before_any() -> None:
    from fedshift.deploy.environment import keep_loopback_off_the_proxy

    keep_loopback_off_the_proxy()


@app.command()
@reports_errors
def init(
    folder: Folder,
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="The name or address at which sites reach the server.")
    ],
    sites: Annotated[str, text("a,b,c", "The sites' names.")],
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65535, help="The port that sites connect to.")] = 8443,
    strict: Annotated[bool, typer.Option("--strict", help="It changes nothing: every site is strict.")] = False,
) -> None:
    """Write the certificates, an invitation per site, and one bundle per machine."""
    from fedshift.common.config.options import split_names
    from fedshift.common.config.settings import DEFAULT_BACKBONE
    from fedshift.common.errors import UserError
    from fedshift.deploy.operator.backbones import pack_backbone
    from fedshift.deploy.operator.bundles import create

    create(folder, host, port, split_names(sites))
    try:
        pack_backbone(folder, DEFAULT_BACKBONE)
    except UserError:
        print(
            f"The backbone {DEFAULT_BACKBONE} cannot be downloaded here, so methods that need it cannot run yet. "
            f"Where it can be, use: fedshift deploy backbone {shlex.quote(str(folder))} {DEFAULT_BACKBONE}"
        )
    print(f"Give {folder / 'server'} to the server, and each folder in {folder / 'sites'} to its own site only.")
    print(f"No machine needs {folder / 'authority'}; keep it secret.")


@app.command()
@reports_errors
def add(
    folder: Folder,
    site: Site,
    public_key: Annotated[Path | None, text("FILE", "Register a key that the site made itself.")] = None,
) -> None:
    """Invite another site, and write its bundle."""
    from fedshift.deploy.operator import bundles

    print(f"Give {bundles.add(folder, site, public_key)} to {site}. {_COPY}")
    if public_key:
        print(f"{site} puts its private key there, as site.key.")


@app.command()
@reports_errors
def revoke(folder: Folder, site: Site) -> None:
    """Shut a site's key out for good."""
    from fedshift.deploy.operator import bundles

    bundles.revoke(folder, site)
    print(f"Revoked {site}. {_COPY}")


@app.command()
@reports_errors
def approve(
    bundle: Bundle,
    code: Annotated[str, typer.Argument(metavar="FILE.py[:NAME]", help="A file, and the method or backbone in it.")],
) -> None:
    """At a site, as the user who runs it: allow a method to run, exactly as its file is now. Read it first."""
    from fedshift.client_app.privacy.approvals import Approvals
    from fedshift.common.plugins.references import file_of
    from fedshift.deploy.operator.bundles import SITE_FILE, read_bundle

    read_bundle(bundle / SITE_FILE)
    file = file_of(code) or code
    approval = Approvals(bundle).approve(Path(file), code.removeprefix(file).lstrip(":"))
    print(f"Approved {approval.read_text(encoding='utf-8')} with the SHA-256 {approval.name.partition('-')[0]}.")
    print(f"To take that back, delete {approval}")


@app.command()
@reports_errors
def backbone(
    folder: Folder, name: Annotated[str, typer.Argument(metavar="BACKBONE", help="As in --set backbone=.")]
) -> None:
    """Copy a pretrained backbone into every bundle, for machines without internet."""
    from fedshift.deploy.operator.backbones import pack_backbone

    for copy in pack_backbone(folder, name):
        print(f"Wrote {copy}")


@app.command()
@reports_errors
def server(bundle: Bundle, state: State) -> None:
    """Run the server: Flower's SuperLink behind an nginx gateway."""
    from fedshift.deploy.server.server_service import run_server

    run_server(bundle.resolve(), state.resolve())


@app.command()
@reports_errors
def site(bundle: Bundle, data: SiteData, state: State) -> None:
    """Run a site: a Flower node, on the site's own images."""
    from fedshift.deploy.site.site_service import run_site

    run_site(bundle.resolve(), data.resolve(), state.resolve())


@app.command()
@reports_errors
def check(
    bundle: Bundle,
    data: SiteData,
    state: Annotated[Path, text("DIR", "Where the site will keep its state; by default this folder.")] = Path(),
) -> int:
    """At a site: check the server, certificate, clock, device, disk and data. A problem gives status 2."""
    from fedshift.deploy.site.site_check import check_site
    from fedshift.terminal import plain_console

    console = plain_console()
    problems = 0
    for verdict, topic, found in check_site(bundle.resolve(), data.resolve(), state.resolve()):
        console.print(f"{verdict:<8} {topic:<12} {found}".replace("\n", "\n" + " " * 22), soft_wrap=True)
        if verdict == "problem":
            problems += 1
    console.print(f"\n{problems} problem(s) must be mended first." if problems else "\nThe site is ready.")
    return 2 if problems else 0


@app.command()
@reports_errors
def status(bundle: ServerBundle, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """On the server: show which sites are online, where each run stands, and what its sites are doing."""
    from fedshift.deploy.operator.status import as_lines, read_status

    found = read_status(bundle)
    lines = [json.dumps(found, indent=2)] if as_json else as_lines(found)
    for line in lines:
        print(line)


@app.command()
@reports_errors
def runs(bundle: ServerBundle, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """On the server: list every run that was submitted, and how it ended."""
    from fedshift.deploy.operator.run_history import read_history

    history = read_history(bundle)
    rows = [[entry[key] for key in ("submitted", "status", "method", "folder")] for entry in history]
    print(json.dumps(history, indent=2) if as_json else "\n".join("\t".join(map(shown, row)) for row in rows))


@app.command()
@reports_errors
def stop(
    bundle: ServerBundle,
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="Its folder, if several are under way.")] = None,
) -> None:
    """On the server: stop a run. It can be resumed."""
    from fedshift.deploy.operator import run_history

    print(f"Stopped the run in {run_history.stop(bundle, run)}.")


@app.command()
@reports_errors
def run(
    bundle: ServerBundle,
    config: options.ConfigFile = None,
    method: options.Method = None,
    scenario: options.Scenario = None,
    dataset: Annotated[str | None, text("NAME", "A catalogue name, for its domain order and settings.")] = None,
    preset: options.Preset = None,
    sites: Annotated[str | None, text("a,b,c", "The sites that take part; by default all.")] = None,
    domains: options.Domains = None,
    target: Annotated[str | None, text("SITE", "The target of an adaptation run.")] = None,
    hold_out: options.HoldOut = None,
    seed: options.Seed = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
    resume: options.Resume = False,
    init_from: options.InitFrom = None,
) -> None:
    """On the server: train a model on the sites."""
    from fedshift.launch.environment import PRIVACY_SWITCHES

    os.environ.update(PRIVACY_SWITCHES)
    interrupt_on_signals()
    from fedshift.deploy.operator.submit import submit

    flags = {"method": method, "dataset": dataset, "preset": preset, "sites": sites, "domains": domains, "seed": seed}
    flags |= {"scenario": scenario, "target": target, "hold-out": hold_out, "init-from": init_from}
    submit(bundle, options.request_of(config, assignments, out, resume, **flags))


@app.command()
@reports_errors
def compare(
    bundle: ServerBundle,
    out: study.ComparisonFolder,
    method: options.Method = None,
    sites: Annotated[str | None, text("a,b,c", "The sites that take part; by default all.")] = None,
    folds: study.Folds = 5,
    stop_after: study.StopAfter = None,
    assignments: options.Assignments = None,
) -> int:
    """On the server: for each site, alone, federated, with its own head, and unseen. Run it again to resume."""
    from fedshift.launch.environment import PRIVACY_SWITCHES

    os.environ.update(PRIVACY_SWITCHES)
    from fedshift.deploy.operator.submit import submit
    from fedshift.deploy.server.registry import members

    given = options.request_of(None, assignments, None, False, method=method, sites=sites).layers[-1]
    settings = {"sites": list(members(bundle))} | given | {"engine": "deployment"}
    return study.show_comparison(settings, out, folds, stop_after, lambda request: submit(bundle, request))


@app.command(hidden=True)
def health(state: Path) -> None:
    """For a container's health check."""
    from fedshift.deploy.environment import is_healthy

    raise typer.Exit(0 if is_healthy(state) else 1)


@app.command(hidden=True)
@reports_errors
def demo(folder: Path, host: Annotated[str, typer.Option()]) -> None:
    """Write the bundles and images of docker-compose.yml."""
    from fedshift.deploy.operator.demo_federation import prepare_demo

    prepare_demo(folder, host)
