"""Keep the small records of finished runs in records/, and rebuild the published tables and picture from them.

Usage: python scripts/records.py [SWEEP_OUT ...]     A sweep's folder should be named after its file.
"""

import json
import re
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import adaptation_tables
import tomli_w
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats

import fedshift
from fedshift.common.results.results_file import RESULTS_FILE
from fedshift.common.storage.formats import RUN_CONFIG
from fedshift.common.storage.run_folder import RunFolder
from fedshift.report.comparison import comparison_table
from fedshift.report.figures import STYLE
from fedshift.report.groups import Benchmark, ReportRow, collect
from fedshift.report.tables import Table, as_markdown, table_of

ROOT = Path(__file__).resolve().parent.parent
RECORDS, PICTURE = ROOT / "records", ROOT / "docs/results.png"
PAGES = ROOT / "docs/results.md", ROOT / "README.md"
PAPERS: dict[str, dict[str, list[float]]] = tomllib.loads((RECORDS / "papers.toml").read_text(encoding="utf-8"))
SEEDED = {"Office-Caltech10": "office-caltech10-incremental", "Digits": "digits-incremental"}
CLIFF = "office-caltech10-cliff"
REPLACED = "office-caltech10-replaced"
IN_TURN = {"Office-Caltech10, cliff": CLIFF, "Digits": "digits-incremental", "PACS": "pacs-incremental"}
OF_THE_PAPER = "reffil", "finetune", "fedlwf", "fedewc", "fedl2p", "feddualprompt"
EXPERTS_ALONE, FROZEN_ALONE = "fedtune with blend=1", "fedridge at that size"
SMALLER = 32  # pixels; fedridge's own presets have larger images
FULL_SCALE = "reffil-protocols"
ADAPTED = {"PACS": "pacs-adaptation", "Office-Caltech10": "office-caltech10-adaptation"}
PARTS = "cdap", "gpl", "dpcl", "mixup"  # of the papers' methods; each is on by default
STUDIES = [(name, "balanced_accuracy") for name in ("ham10000", "blood-cells", "ultrasound")] + [("ultrasound", "auc")]
COLOURS = dict.fromkeys(("fedtune", "fedridge", "fedridge-adapt"), "#9ecae1") | dict.fromkeys(
    ("reffil", "fdac"), "#fdbe85"
)
_SCRATCH = tempfile.TemporaryDirectory(prefix="fedshift-records-")


def sweep_file(name: str) -> Path:
    (found,) = ROOT.glob(f"sweeps/*/{name}.toml")
    return found


def kept_runs(name: str) -> dict[str, dict[str, Any]]:
    """A sweep's file has a line for each run: its name, the text of its config.toml, and its results."""
    file = RECORDS / f"{name}.jsonl"
    lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
    return {run["name"]: run for run in map(json.loads, lines)}


def keep(out: Path) -> None:
    """The finished runs of the sweep in that folder, with paths that hold in any clone."""
    name = out.resolve().name
    kept = kept_runs(name)
    data = tomllib.loads(sweep_file(name).read_text(encoding="utf-8"))["data"]
    for run in (fedshift.load(path.parent) for path in out.glob(f"*/{RESULTS_FILE}")):
        method = run.config["method"]
        paths = {"data": f"../{data}"}
        if ":" in method:
            paths["method"] = f"../../../sweeps/cpu/{Path(method).name}"
        config = tomli_w.dumps(RUN_CONFIG.stamped(run.config | paths))
        if run.results["status"] == "completed":
            kept[run.folder.name] = {"name": run.folder.name, "config": config, "results": run.results}
    lines = [json.dumps(kept[key], ensure_ascii=False) + "\n" for key in sorted(kept)]
    (RECORDS / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


@cache
def unpacked(name: str) -> Path:
    """A sweep's records as run folders, for as long as this process lasts."""
    sweep = Path(_SCRATCH.name, "records", name)
    for run in kept_runs(name).values():
        folder = RunFolder(sweep / run["name"])
        folder.path.mkdir(parents=True)
        folder.config.write_text(run["config"], encoding="utf-8")
        (folder.path / RESULTS_FILE).write_text(json.dumps(run["results"]), encoding="utf-8")
    return sweep


def benchmark(name: str) -> Benchmark:
    (only,), left_out = collect([unpacked(name)])
    if left_out:
        sys.exit("\n".join(left_out))
    if only.dataset.endswith(".csv"):  # A manifest goes by its whole path, which differs between clones.
        only.dataset = Path(only.dataset).parent.name
    return only


@dataclass
class BesidePaper(Table):
    printed: list[list[float]]  # the paper's figures for each row

    def cells(self) -> list[list[str]]:
        header, *lines = super().cells()
        for line, figures in zip(lines, self.printed, strict=True):
            for place, figure in enumerate(figures, header.index(self.figures[0])):
                line[place] += "" if line[place] == "–" else f" ({figure:.1f})"
        return [header, *lines]


def accuracies(name: str) -> str:
    ours, paper = benchmark(name), PAPERS.get(name, {})
    if unknown := paper.keys() - {group.label for group in ours.groups}:
        print(f"No run in {name} for the paper's {'; '.join(sorted(unknown))}.", file=sys.stderr)
    return as_markdown(BesidePaper(**vars(table_of(ours)), printed=[paper.get(g.label, []) for g in ours.groups]))


def lead(ours: ReportRow, rival: ReportRow, figure: str) -> str:
    """The mean difference and its 95% t-interval. Runs pair up by seed, which fixes their clients and shards."""
    theirs = {record.seed: getattr(record.results, figure) for record in rival.records}
    gaps = [getattr(record.results, figure) - theirs[record.seed] for record in ours.records if record.seed in theirs]
    if len(gaps) < 2:
        return "–"
    margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    text = f"{fmean(gaps):+.1f} ± {margin:.1f}".replace("-", "−")
    return f"**{text}**" if abs(fmean(gaps)) > margin else text


def short_name(group: ReportRow) -> str:
    """The method, and the parts that are switched off or cut down."""
    method, config = group.first.results.method, group.first.config
    options = config.get("options", {})
    if off := [key for key, value in options.items() if key in PARTS and not value]:
        return f"{method} without {' and '.join(off)}"
    if options.get("blend") == 1:
        return EXPERTS_ALONE
    return FROZEN_ALONE if method == "fedridge" and config["image-size"] <= SMALLER else method


def from_scratch(name: str) -> dict[str, ReportRow]:
    groups = benchmark(name).groups
    return {short_name(g): g for g in groups if g.first.settings["backbone"] in ("resnet10", "random-conv")}


def markdown(lines: list[list[str]]) -> str:
    header, *rows = lines
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def leads() -> list[list[str]]:
    benchmarks = SEEDED | {"Replaced": REPLACED, "Cliff": CLIFF}
    columns = [(title, from_scratch(name), key) for title, name in benchmarks.items() for key in ("avg", "last")]
    lines = [["`reffil` minus", *(f"{title}, {key.title()}" for title, _, key in columns)]]
    for rival in sorted(columns[0][1].keys() - {"reffil", "fedridge", "fedtune"}):
        cells = [lead(groups["reffil"], groups[rival], key) if rival in groups else "–" for _, groups, key in columns]
        lines.append([rival, *cells])
    return lines


def protocols() -> list[list[str]]:
    """The pooled accuracy on Office-Caltech10 after each task: the paper's, and ours at two scales."""
    full_scale = benchmark(FULL_SCALE)
    small_scale = [from_scratch(name) for name in (SEEDED["Office-Caltech10"], REPLACED, CLIFF)]
    lines = [["Method", "Run", *full_scale.domains, "Avg", "Minutes", "Precision"]]
    for method, printed in PAPERS["by-task"].items():
        lines.append([f"`{method}`", "**The paper's own**", *_with_mean(printed), "", ""])
        full = [group for group in full_scale.groups if group.first.results.method == method]
        full.sort(key=lambda group: group.first.config["transition"])
        for group in [*full, *(groups[method] for groups in small_scale)]:
            lines.append(["", *_by_task(group)])
    return lines


def _by_task(group: ReportRow) -> list[str]:
    config = group.first.config
    without_old_images = "cliff" if config["transition"] == 1 else "replaced"
    protocol = without_old_images if config["retain"] == "none" else "described"
    tasks = zip(*(record.results.steps for record in group.records), strict=True)
    figures = [fmean(step.pooled_accuracy for step in steps) for steps in tasks]
    minutes = f"{group.first.results.seconds / 60:.0f}" if config["preset"] == "paper" else ""
    return [f"`{config['preset']}`, {protocol}", *_with_mean(figures), minutes, group.first.settings["precision"]]


def _with_mean(figures: list[float]) -> list[str]:
    return [f"{figure:.1f}" for figure in (*figures, fmean(figures))]


def mean_last(group: ReportRow) -> float:
    return fmean(record.results.last or 0.0 for record in group.records)


def trained() -> list[list[str]]:
    """fedtune's Last beside that of its frozen features, and that of the paper's best method."""
    lines = [["Last", "`fedtune`", "`fedridge` at that size", "Gain from training", "The best of the paper's methods"]]
    for title, name in IN_TURN.items():
        groups = from_scratch(name)
        tuned, frozen = groups["fedtune"], groups[FROZEN_ALONE]
        best = max(OF_THE_PAPER, key=lambda method: mean_last(groups[method]))
        figures = [f"{mean_last(group):.1f}" for group in (tuned, frozen)]
        lines.append([title, *figures, lead(tuned, frozen, "last"), f"`{best}` {mean_last(groups[best]):.1f}"])
    return lines


def tuned() -> list[list[str]]:
    """Balanced accuracy on the medical sets, as a mean over their splits: of all test images, and of the sites."""
    record = json.loads((RECORDS / "tuned-features.json").read_text(encoding="utf-8"))
    lines = [
        ["Data", "Method", "Shared: all images", "Shared: mean of sites", "Own heads: all", "Own heads: mean", "AUC"]
    ]
    for name, methods in record.items():
        for method, runs in sorted(methods.items()):
            figures = [
                fmean(figure(run[model]) for run in runs)
                for model in ("shared", "personal")
                for figure in (_all, _mean)
            ]
            auc = fmean(run["shared"]["overall"]["auc"] for run in runs)
            lines.append([f"`{name}`", f"`{method}`", *(f"{figure:.1f}" for figure in figures), f"{auc:.3f}"])
    return lines


def _all(scores: dict[str, dict[str, float]]) -> float:
    return scores["overall"]["balanced_accuracy"]


def _mean(scores: dict[str, dict[str, float]]) -> float:
    return fmean(each["balanced_accuracy"] for site, each in scores.items() if site != "overall")


def comparisons() -> list[list[str]]:
    """Each medical set's balanced accuracies, and the ultrasound set's AUCs."""
    lines: list[list[str]] = []
    for name, figure in STUDIES:
        found = json.loads((RECORDS / f"{name}-comparison.json").read_text(encoding="utf-8"))
        (title, *header), *rows = comparison_table(found | {"pooled": {}}, figure)  # That equals `federated`.
        lines += [["Data", "Site", *header]] if not lines else []
        lines += [[f"`{name}`, {title}" if row is rows[0] else "", *row] for row in rows]
    return lines


def flamby() -> list[list[str]]:
    """Balanced accuracy at each centre, on FLamby's split."""
    results = json.loads((RECORDS / "ham10000-flamby.json").read_text(encoding="utf-8"))
    rows = {f"FLamby: {method}": figures for method, figures in PAPERS["flamby"].items()}
    for title, key in {"`fedridge`: the shared model": "shared_evaluation", "**`fedridge`**": "evaluation"}.items():
        scores = [each["balanced_accuracy"] for each in results[key]["per_domain"].values()]
        rows[title] = [*scores, fmean(scores)]
    lines = [[title, *(f"{figure:.1f}" for figure in figures)] for title, figures in rows.items()]
    return [["Balanced accuracy (%)", *results["domains"], "Mean"], *lines]


def arrivals() -> list[list[str]]:
    """The accuracy on the classes that a task brings, and on the older ones, at the end of that task."""
    found = benchmark("office-caltech10-new-classes")
    lines = [["New / old classes after", *found.domains[1:]]]
    for group in found.groups:
        cells = []
        for steps in zip(*(record.results.steps[1:] for record in group.records), strict=True):
            new = fmean(step.new_classes_accuracy or 0.0 for step in steps)
            old = fmean(step.old_classes_accuracy or 0.0 for step in steps)
            cells.append(f"{new:.1f} / {old:.1f}")
        lines.append([f"`{short_name(group)}`", *cells])
    return lines


def headlines() -> list[list[str]]:
    """The README's table."""
    lines = [["Benchmark", "Trained, then solved", "Closed form", "The paper's method", "Its plain baseline"]]
    for title, name in SEEDED.items():
        groups = from_scratch(name)
        cells = [f"`{m}` {mean_last(groups[m]):.1f}" for m in ("fedtune", "fedridge", "reffil", "finetune")]
        lines.append([f"{title}: domains arrive in turn, and nothing is pretrained", *cells])
    for title, name in ADAPTED.items():
        means = mean_over_targets(name)
        cells = [f"`{method}` {means[method]:.1f}" for method in ("fedridge-adapt", "fdac", "source-only")]
        lines.append([f"{title}: a target without labels, on a pretrained network", "–", *cells])
    return lines


def mean_over_targets(name: str) -> dict[str, float]:
    whole = [group for group in benchmark(name).groups if len(group.records) == 4]
    return {short_name(g): fmean(record.results.target_accuracy or 0.0 for record in g.records) for g in whole}


def rebuilt(page: str) -> str:
    """Fill each `<!-- records/NAME -->` block with that sweep's table, and the others by the function of that name."""
    makers = leads, protocols, trained, tuned, comparisons, flamby, arrivals, headlines, *adaptation_tables.TABLES
    tables = {table.__name__: table for table in makers}

    def fill(block: re.Match[str]) -> str:
        table = accuracies(block[2]) if block[2] else markdown(tables[block[1]]())
        return f"<!-- {block[1]} -->\n{table}<!-- end -->"

    return re.sub(r"<!-- (records/([\w-]+)|\w+) -->.*?<!-- end -->", fill, page, flags=re.DOTALL)


def picture() -> Figure:
    """A bar for each method's mean, and a dot for each seed."""
    panels = {}
    for title, name in SEEDED.items():
        whole = {method: group for method, group in from_scratch(name).items() if " " not in method}
        panels[f"{title}: after the last domain"] = {
            m: [r.results.last or 0.0 for r in g.records] for m, g in whole.items()
        }
    panels["PACS: mean of four unlabelled targets"] = {
        method: [mean] for method, mean in mean_over_targets(ADAPTED["PACS"]).items()
    }
    figure = Figure((10, 2.6), layout="constrained")
    for axes, (title, scores) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        methods = sorted(scores, key=lambda method: fmean(scores[method]))
        colours = [COLOURS.get(method, "#d9d9d9") for method in methods]
        bars = axes.barh(methods, [fmean(scores[method]) for method in methods], color=colours)
        for bar, method in zip(bars, methods, strict=True):
            axes.text(2, method, f"{bar.get_width():.1f}", va="center")
            if len(seeds := scores[method]) > 1:
                axes.plot(seeds, [method] * len(seeds), ".", color="#444444", ms=4)
        axes.set(xlim=(0, 100), xlabel="Accuracy (%)")
        axes.set_title(title, fontsize=9, loc="right")
    return figure


if __name__ == "__main__":
    for sweep in map(Path, sys.argv[1:]):
        keep(sweep)
    for page in PAGES:
        page.write_text(rebuilt(page.read_text(encoding="utf-8")), encoding="utf-8")
    with rc_context(STYLE):
        picture().savefig(PICTURE, dpi=120, metadata={"Software": None})
