"""The `fedshift` command. Each subcommand imports what it needs, so that --help answers at once."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import fedshift
from fedshift.commands import cache, decisions, deploy, experiments, model, options, study
from fedshift.commands import data as data_commands
from fedshift.commands.options import text
from fedshift.common.errors import UserError
from fedshift.common.text import escape_what_cannot_be_shown
from fedshift.launch.exits import interrupt_on_signals, reports_errors

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(data_commands.app, name="data")
app.add_typer(deploy.app, name="deploy")
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedshift {fedshift.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Federated learning under domain shift, on Flower."""
    escape_what_cannot_be_shown()
    sys.path.append(str(Path.cwd()))  # for --method my.module:MyMethod


@app.command()
@reports_errors
def run(
    config: options.ConfigFile = None,
    method: options.Method = None,
    scenario: options.Scenario = None,
    dataset: Annotated[str | None, text("NAME", "demo (the default), folder, or a catalogue name.")] = None,
    data: Annotated[str | None, text("PATH", "<domain>/<class>/<image> folders, an archive, a manifest.")] = None,
    preset: options.Preset = None,
    domains: options.Domains = None,
    target: Annotated[str | None, text("DOMAIN", "The unlabelled domain of an adaptation run.")] = None,
    hold_out: options.HoldOut = None,
    seed: options.Seed = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
    engine: Annotated[str | None, text("NAME", "processes (the default), ray or inline.")] = None,
    resume: options.Resume = False,
    init_from: options.InitFrom = None,
) -> None:
    """Train a model in a simulated federation."""
    from fedshift.launch.launcher import Launcher

    flags = {"method": method, "dataset": dataset, "data": data, "preset": preset, "domains": domains, "seed": seed}
    flags |= {"scenario": scenario, "target": target, "hold-out": hold_out, "engine": engine, "init-from": init_from}
    request = options.request_of(config, assignments, out, resume, **flags)
    interrupt_on_signals()
    try:
        with Launcher() as launcher:
            launcher.launch(request)
    finally:
        if sys.stdout.isatty():
            print("\x1b[?25h", end="", flush=True)  # A progress bar that was killed leaves the cursor hidden.


@app.command()
def methods(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the methods, and what each one sends out of a site."""
    from rich.table import Table

    from fedshift.common.privacy.rules import noisy_records
    from fedshift.common.scenarios import scenarios_of
    from fedshift.strategies import find_method, method_references
    from fedshift.terminal import plain_console

    listed: list[dict[str, Any]] = []
    for name in method_references():
        try:
            method = find_method(name)
        except UserError as error:
            plain_console(stderr=True).print(f"Warning: the installed method '{name}' is broken. {error}")
            continue
        fields = method.options.model_fields.values()
        listed.append(
            {
                "name": name,
                "scenario": method.scenario,
                "scenarios": scenarios_of(method.scenario),
                "sends": ["weights", *method.sends] if method.sends_weights else list(method.sends),
                "sends_with_epsilon": noisy_records(method.private or method),
                "description": (method.__doc__ or "").strip().partition("\n")[0],
                "options": {f.alias: None if f.is_required() else f.default for f in fields},
            }
        )
    if as_json:
        print(json.dumps(listed, indent=2, default=str))
        return
    table = Table("method", "scenario", "sends", "description", box=None)
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    for row in listed:
        table.add_row(row["name"], row["scenario"], ", ".join(row["sends"]), row["description"])
    plain_console().print(table)
    plain_console().print("\nThese take an epsilon. A labelled site then sends only these sums, with noise:")
    for row in listed:
        if row["sends_with_epsilon"]:
            plain_console().print(f"  {row['name']}: {', '.join(row['sends_with_epsilon'])}")


for _command in (
    *(model.predict, decisions.evaluate, decisions.threshold, model.adapt, model.withdraw, model.record, model.trust),
    *(study.compare, experiments.sweep, experiments.report, experiments.export),
):
    app.command()(_command)


def main() -> None:
    app(prog_name="fedshift")
