"""The commands that take a finished run's model: `predict`, `adapt`, `withdraw` and `record`."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedshift.commands import options
from fedshift.commands.options import text
from fedshift.common.errors import UserError
from fedshift.common.storage.files import Output
from fedshift.common.text import counted, shown, shown_lines
from fedshift.launch.exits import reports_errors

Finished = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")]
NewFolder = Annotated[Path, text("DIR", "A new folder for the new model.")]


@reports_errors
def predict(
    run: Finished,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images, folders of them, or manifests.")],
    csv: Annotated[Path | None, text("FILE", "Write the columns path, label and confidence here.")] = None,
    site: options.Site = None,
    device: options.Device = "auto",
    skip_unreadable: Annotated[bool, typer.Option("--skip-unreadable", help="Name them, and label the rest.")] = False,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column p_<class> for each.")] = False,
    unfamiliar: Annotated[bool, typer.Option("--unfamiliar", help="Flag images unlike the training images.")] = False,
    per_group: Annotated[bool, typer.Option("--per-group", help="Give one row for each patient.")] = False,
    explain: Annotated[Path | None, text("DIR", "Draw here what the model looks at in each image.")] = None,
    assignments: options.FileAssignments = None,
) -> None:
    """Label images with a run's final model."""
    from fedshift.common.config.reading import Reading
    from fedshift.common.evaluation.familiarity import UNFAMILIAR
    from fedshift.common.results.predictions import as_csv, groups_as_csv, holds_predictions
    from fedshift.datasets.reading.group_names import group_names
    from fedshift.model.explain import Explainer, MapFolder
    from fedshift.model.per_group import per_group as pool
    from fedshift.model.predict import Predictor
    from fedshift.terminal import plain_console

    files = options.file_settings(assignments, **({"skip-unreadable": True} if skip_unreadable else {}))
    if csv is not None and csv.resolve() in [path.resolve() for path in paths]:
        raise UserError(f"{csv} is also an input. Choose another name for --csv.")
    output = Output(csv, "--csv", holds_predictions) if csv else None
    map_folder = MapFolder(explain, paths) if explain else None
    options.prepare_device(device)
    with plain_console(stderr=True).status("Labelling the images"):
        predictor = Predictor(run, device, site)
        explainer = Explainer(predictor) if explain else None
        names = group_names(paths, Reading(**files.model_dump()), predictor.classes) if per_group else {}
        images = predictor.predict_files(paths, files, unfamiliar)
    maps = map_folder.outputs(images.predictions, files.frames) if map_folder else []
    groups = pool(images, names, predictor.calibration) if per_group else None
    predictions, by_class, remarks, distances = groups or images

    columns: dict[str, Sequence[Any]] = {}
    if probabilities:
        columns |= {f"p_{name}": column for name, column in by_class.items()}
    if unfamiliar:
        flags = ["yes" if distance >= UNFAMILIAR else "no" for distance in distances]
        columns |= {"unfamiliar": flags, "distance": distances}
        unlike = sum(distance >= UNFAMILIAR for distance in images.distances)
        remarks.append(f"{unlike:,} of {len(images.distances):,} images are unlike any seen in training.")
    if output is None:
        _print_rows(predictions, columns, with_titles=per_group or bool(columns))
    else:
        output.write(groups_as_csv(groups.predictions, columns) if groups else as_csv(images.predictions, columns))
        print(f"Wrote {len(predictions)} predictions to {csv}", file=sys.stderr)
    counts = Counter(prediction.label for prediction in predictions)
    for remark in (*remarks, "Predicted: " + ", ".join(f"{shown(name)} {counts[name]:,}" for name in by_class)):
        print(remark, file=sys.stderr)
    if explainer:
        with plain_console(stderr=True).status("Drawing the maps") as status:
            for number, (path, prediction, file) in enumerate(maps, 1):
                status.update(f"Drawing map {number:,} of {len(maps):,}")
                file.write(explainer.draw(path, prediction))
        print(f"Wrote {counted(len(maps), 'map')} to {explain}", file=sys.stderr)


def _print_rows(predictions: Sequence[Any], columns: dict[str, Sequence[Any]], with_titles: bool) -> None:
    if with_titles:
        print(*predictions[0]._fields, *map(shown, columns), sep="\t")
    for row, (*names, confidence) in enumerate(predictions):
        further = [column[row] for column in columns.values()]
        cells = [cell if isinstance(cell, str) else f"{cell:.6f}" for cell in further]
        print(*(shown(str(name)) for name in names), f"{confidence:.3f}", *cells, sep="\t")


@reports_errors
def adapt(
    run: Finished,
    data: Annotated[Path, text("PATH", "One site's images: a folder or a manifest.")],
    out: NewFolder,
    labelled: Annotated[bool, typer.Option("--labelled", help="Read their labels, and fit the site a head.")] = False,
    method: Annotated[str | None, text("M", "A method that needs no source; by default one that fits.")] = None,
    site: options.Site = None,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
) -> None:
    """Adapt a finished model to a new site's images, on this machine alone. By default no label is read."""
    from fedshift.model.adapt import adapt
    from fedshift.model.new_site_head import fit_new_site
    from fedshift.terminal import plain_console

    options.prepare_device(device)
    given = options.request_of(None, assignments, None, False, method=method, device=device).layers[-1]
    if labelled:
        remarks = fit_new_site(run, data.absolute(), out, given, site)
        print(shown_lines("\n".join([*remarks, f"The model with this site's own head is in {out}"])))
        return
    with plain_console(stderr=True).status("Adapting"):
        adapted = adapt(run, data, out, given, site)
    lines = [*adapted.remarks, *(adapted.choice.describe(out) if adapted.choice else ()), *adapted.evidence.describe()]
    lines += [f"Warning: {warning}" for warning in adapted.evidence.warnings]
    lines.append(f"The method was {adapted.method}. The model and predictions.csv are in {out}")
    print(shown_lines("\n".join(lines)))


@reports_errors
def withdraw(
    run: Finished,
    domain: Annotated[str, text("NAME", "The domain or the site that leaves.")],
    out: NewFolder,
    sums: Annotated[Path | None, text("DIR", "After a masked run: the contributions that the site has kept.")] = None,
) -> None:
    """Make the model that a closed-form run would have given without one site. No image is read."""
    from fedshift.model.withdraw import withdraw

    print(shown_lines("\n".join(withdraw(run, domain, out, sums))))


@reports_errors
def trust(code: Annotated[str, typer.Argument(metavar="FILE.py:NAME", help="As the refusal gives it.")]) -> None:
    """Let stored runs use a method's or a backbone's code that you have read. It runs with your rights."""
    from fedshift.common.config.request import normalise
    from fedshift.common.plugins import trusted_code

    if ":" not in code:
        raise UserError(f"Name the code as a run does, as in {shown(code)}:MyMethod.")
    trusted_code.trust(normalise({"method": code}, Path.cwd())["method"])
    print(f"Stored runs may now use {shown(code.rpartition(':')[0])}.")


@reports_errors
def record(run: Finished, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show which sites, classes, runs and withdrawals are behind a model, with its scores and privacy settings."""
    from fedshift.report.model_record import ModelRecord
    from fedshift.terminal import plain_console, print_scores

    found = ModelRecord.of(run)
    if as_json:
        print(json.dumps(found.model_dump(mode="json"), indent=2))
        return
    print(shown_lines("\n".join(found.describe())))
    if found.evaluation:
        print_scores(plain_console(), found.evaluation)
