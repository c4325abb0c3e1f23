"""`fedshift evaluate` and `fedshift threshold`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedshift.commands import options
from fedshift.commands.model import Finished, NewFolder
from fedshift.commands.options import text
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.storage.files import Output
from fedshift.common.text import counted, shown_lines
from fedshift.launch.exits import reports_errors

if TYPE_CHECKING:
    from fedshift.model.evaluate import Scored
    from fedshift.model.held_out import EvaluationSettings

Labelled = Annotated[Path | None, text("PATH", "Labelled images, in any form; by default the run's own test images.")]
PositiveClass = Annotated[str | None, text("NAME", "The class to find; by default the disease, if the names tell.")]
Prevalence = Annotated[float | None, text("P", "Also give predictive values where this share has that class.")]


@reports_errors
def evaluate(
    run: Finished,
    data: Labelled = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    split: Annotated[str | None, text("train|validation|test", "Score only this split of the data.")] = None,
    task: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Score the model from the end of task N.")
    ] = None,
    by: Annotated[str | None, text("COLUMN", "Score by this column of the manifest, in place of the domain.")] = None,
    per_group: Annotated[bool, typer.Option("--per-group", help="Give --csv a row for each patient.")] = False,
    csv: Annotated[Path | None, text("FILE", "List each image with its label and prediction.")] = None,
    sheet: Annotated[Path | None, text("FILE.png", "Draw the worst mistakes.")] = None,
    positive_class: PositiveClass = None,
    prevalence: Prevalence = None,
    site: options.Site = None,
    device: options.Device = "auto",
    assignments: options.FileAssignments = None,
) -> None:
    """Score a run's final model on labelled images that it was not trained on."""
    from fedshift.common.evaluation.verdict import warnings_about
    from fedshift.model import mistakes
    from fedshift.model.evaluate import score
    from fedshift.terminal import plain_console, print_operating_point, print_scores

    _check_prevalence(prevalence)
    if sheet and sheet.suffix.lower() != ".png":
        raise UserError("The sheet is a PNG file. Name it FILE.png.")
    table = csv and Output(csv, "--csv", mistakes.holds_outcomes)
    picture = sheet and Output(sheet, "--sheet", mistakes.is_sheet)
    options.prepare_device(device)
    settings = _settings(assignments)
    scored = score(run, data and data.absolute(), settings, device, site, split, task)
    if per_group and not scored.images.has_groups:
        raise UserError("--per-group needs groups, and these images have none. Name the patients with `group-by`.")
    name = _class_to_find(scored, positive_class) if positive_class or prevalence else None
    evaluation = (
        scored.by_column(by, settings if data else scored.images.predictor.settings) if by else scored.evaluation
    )
    print(shown_lines("\n".join(scored.remarks)), file=sys.stderr)
    if table:
        table.write(mistakes.as_csv(scored.outcomes(per_group), per_group))
        print(f"Wrote {csv}", file=sys.stderr)
    if picture and (worst := mistakes.worst(scored.outcomes())):
        picture.write(mistakes.as_sheet(worst, scored.images.predictor.settings))
        print(f"Drew the worst {counted(len(worst), 'mistake')} in {sheet}", file=sys.stderr)
    elif picture:
        print("The model made no mistake, so there is no sheet.", file=sys.stderr)
    if as_json:
        print(json.dumps(evaluation.as_json(), indent=2))
        for warning in warnings_about(evaluation):
            print(f"Warning: {shown_lines(warning)}", file=sys.stderr)
        return
    print_scores(plain_console(), evaluation)
    if name:
        print_operating_point(plain_console(), evaluation, name, prevalence)


@reports_errors
def threshold(
    run: Finished,
    sensitivity: Annotated[float, text("S", "The share of that class to find, such as 0.9.")],
    out: NewFolder,
    positive_class: PositiveClass = None,
    data: Labelled = None,
    confidence: Annotated[float, text("C", "With which the sensitivity is met; 0.95 by default.")] = 0.95,
    per_group: Annotated[bool, typer.Option("--per-group", help="Set it for `predict --per-group`.")] = False,
    prevalence: Prevalence = None,
    site: options.Site = None,
    device: options.Device = "auto",
    assignments: options.FileAssignments = None,
) -> None:
    """Set the probability from which a model gives one class, so that it finds a promised share of it."""
    from fedshift.model.threshold import Promise, set_threshold
    from fedshift.terminal import plain_console, print_operating_point

    _check_prevalence(prevalence)
    options.prepare_device(device)
    promise = Promise(sensitivity, positive_class, confidence, per_group)
    scored, lines = set_threshold(run, out, promise, data and data.absolute(), _settings(assignments), device, site)
    name = _class_to_find(scored, None)
    kept = f"With {100 * confidence:g}% confidence, each threshold finds {100 * sensitivity:g}% of {name} or more."
    print(shown_lines("\n".join([*scored.remarks, kept, *lines])))
    print_operating_point(plain_console(), scored.evaluation, name, prevalence)
    print(f"These images set the thresholds, so their sensitivity is no test of the promise. The model is in {out}")


def _settings(assignments: list[str] | None) -> "EvaluationSettings":
    from fedshift.common.config.request import parse_assignments
    from fedshift.common.config.validation import validate
    from fedshift.model.held_out import EvaluationSettings

    return validate(EvaluationSettings, parse_assignments(assignments or []))


def _check_prevalence(prevalence: float | None) -> None:
    if prevalence is not None and not 0 < prevalence < 1:
        raise UserError("The prevalence is a share between 0 and 1, such as 0.05.")


def _class_to_find(scored: "Scored", asked: str | None) -> str:
    classes = scored.images.predictor.classes
    if (name := match_domain(asked, classes) if asked else scored.positive_class) is None:
        raise UserError(f"Name one of the model's classes with --positive-class. {suggest(asked or '', classes)}")
    return name
