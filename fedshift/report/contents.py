"""Which tables a report has: the scenario's own, and those of tasks, domains and bytes."""

from dataclasses import replace
from functools import partial
from statistics import fmean

from fedshift.common.errors import UserError, suggest
from fedshift.common.results.results_file import Results
from fedshift.common.scenarios.base import Columns, apart
from fedshift.report import site_tables
from fedshift.report.differences import differences_from, rows_named
from fedshift.report.groups import Benchmark, Measure, ReportRow, Rows
from fedshift.report.subjects import Subjects
from fedshift.report.tables import DESCRIBING, Table, caption_for, describe, table_of


def tables_of(
    subjects: Subjects, against: str | None = None, per_task: bool = False, by_record: bool = False
) -> tuple[list[Table], list[str]]:
    """The tables, and what was asked for but cannot be given."""
    benchmarks = [ranked(benchmark) for benchmark in subjects.benchmarks]
    if against and not any(rows_named(benchmark, against) for benchmark in benchmarks):
        methods = sorted({row.first.results.method for benchmark in benchmarks for row in benchmark.groups})
        raise UserError(f"--against names '{against}', but no finished run is of it. {suggest(against, methods)}")
    tables = [site_tables.of_comparison(comparison) for comparison in subjects.comparisons]
    tables += [site_tables.of_model(record) for record in subjects.changed_models if record.scores]
    unscored = [record.run.folder for record in subjects.changed_models if not record.scores]
    remarks = [
        f"{folder} has no scores of its own, so it has no table. See `fedshift evaluate`." for folder in unscored
    ]
    for benchmark in benchmarks:
        baselines = rows_named(benchmark, against) if against else []
        if against and not baselines:
            remarks.append(f"{benchmark.title} has no run of {against}, so its tables have no differences.")
        tables.append(_compared(benchmark, benchmark.scenario.table, baselines))
        if (by_site := site_tables.of_benchmark(benchmark)).rows:
            tables.append(by_site)
        if per_task and benchmark.tasks:
            after_each = _compared(benchmark, partial(_after_each_task, benchmark.finished_tasks), baselines)
            tables += [replace(after_each, title=f"{benchmark.title}, by task"), _matrix(benchmark)]
        elif per_task:
            remarks.append(f"{benchmark.title} is one task, so --per-task adds nothing to it.")
        if by_record:
            tables.append(_bytes(benchmark))
    return tables, remarks


def ranked(benchmark: Benchmark) -> Benchmark:
    """On the papers' datasets the rows stay in the order of their names."""
    if benchmark.ranked_by == "accuracy":
        return benchmark
    return replace(benchmark, groups=benchmark.best(len(benchmark.groups)))


def _compared(benchmark: Benchmark, measure: Measure, baselines: list[ReportRow]) -> Table:
    table = table_of(benchmark, measure)
    if not baselines:
        return table
    method = baselines[0].first.results.method
    baseline = baselines[0].label if len(baselines) == 1 else f"the row of {method} with the most settings in common"
    meaning = f"Δ is the row minus {baseline}, paired by seed, and its ± is a 95% t-interval."
    differences = differences_from(baselines, benchmark, measure)
    return replace(table, caption=f"{table.caption} {meaning}", differences=differences)


def _after_each_task(tasks: list[str], rows: Rows) -> tuple[str, list[Columns]]:
    first = rows[0][0]
    tables = []
    for runs in rows:
        steps = [step for run in runs for step in run.steps]
        columns = {task: [step.pooled_accuracy for step in steps if step.domain == task] for task in tasks}
        columns[apart("Avg", tasks)] = [run.avg for run in runs if run.avg is not None]
        tables.append(columns)
    return f"Pooled {first.scored_on} accuracy (%) on the domains so far, after the task that heads the column", tables


def _matrix(benchmark: Benchmark) -> Table:
    rows = []
    for group in benchmark.groups:
        *described, departures = describe(group)
        for task in benchmark.finished_tasks:
            rows.append(([*described, task, departures], [group.accuracies(task, name) for name in benchmark.domains]))
    rule = f"Each domain's {benchmark.groups[0].first.results.scored_on} accuracy (%) after each task"
    caption = f"{caption_for(benchmark, rule)} A domain is scored before its task only with score-ahead=true."
    describing = (*DESCRIBING[:-1], "After", DESCRIBING[-1])
    return Table(
        f"{benchmark.title}, by task and domain", caption, list(benchmark.domains), rows, describing=describing
    )


def _bytes(benchmark: Benchmark) -> Table:
    every_run = [run for group in benchmark.groups for run in group.results]
    names = sorted({name for run in every_run for name in _sent(run)}, key=lambda name: (name[0] != "U", name))
    rows = []
    for group in benchmark.groups:
        by_seed = [[_sent(run) for run in group.results if run.seed == seed] for seed in group.seeds]
        columns = [
            [fmean(run.get(name, 0) for run in runs) / 1e6 for runs in by_seed if any(name in run for run in runs)]
            for name in names
        ]
        rows.append((describe(group), columns))
    caption = "MB that a run's training sent up to the server and down to the clients, in all and by record."
    caption += " Mean ± sample standard deviation over seeds."
    return Table(f"{benchmark.title}, bytes", caption, names, rows, digits=3)


def _sent(run: Results) -> dict[str, int]:
    by_record = {f"{way.title()}: {name}": count for way, sent in run.bytes.items() for name, count in sent.items()}
    return {"Up": run.bytes_up, "Down": run.bytes_down} | by_record
