"""How far a row lies from a baseline. Runs pair up by seed and variant, which fix their clients and images."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from fedshift.common.errors import UserError
from fedshift.report.groups import Benchmark, Measure, ReportRow


@dataclass(frozen=True)
class Difference:
    baseline: str
    gaps: list[float]  # one for each seed that both rows have

    @property
    def pairs(self) -> int:
        return len(self.gaps)

    @property
    def mean(self) -> float:
        return fmean(self.gaps)

    @property
    def margin(self) -> float | None:
        """Half of Student's 95% interval for the mean."""
        from scipy.stats import t

        if self.pairs < 2:
            return None
        return float(t.ppf(0.975, self.pairs - 1)) * stdev(self.gaps) / math.sqrt(self.pairs)

    def as_text(self, digits: int) -> str:
        mean = f"{self.mean:+z.{digits}f}".replace("-", "−")
        return mean if self.margin is None else f"{mean} ± {self.margin:.{digits}f}"


def rows_named(benchmark: Benchmark, name: str) -> list[ReportRow]:
    """`name` is a row's label, or a method."""
    labelled = [row for row in benchmark.groups if row.label == name]
    return labelled or [row for row in benchmark.groups if row.first.results.method == name]


def differences_from(
    baselines: list[ReportRow], benchmark: Benchmark, measure: Measure
) -> list[list[Difference | None]]:
    """For each row and figure. Of several baselines, a row gets the one with the most settings in common."""
    if len(baselines) == len(benchmark.groups) > 1:
        raise _ambiguous(baselines)
    figures = measure([row.results for row in benchmark.groups])[1][0]
    table: list[list[Difference | None]] = []
    for row in benchmark.groups:
        baseline = _nearest(baselines, row)
        gaps = {} if baseline is row else _gaps(row, baseline, benchmark, measure)
        table.append([Difference(baseline.label, gaps[name]) if name in gaps else None for name in figures])
    return table


def _nearest(baselines: list[ReportRow], row: ReportRow) -> ReportRow:
    def distance(baseline: ReportRow) -> int:
        ours, theirs = row.first.choices, baseline.first.choices
        return sum(ours[key] != theirs[key] for key in ours.keys() & theirs.keys())

    if row in baselines:
        return row
    least = min(map(distance, baselines))
    nearest = [baseline for baseline in baselines if distance(baseline) == least]
    if len(nearest) > 1:
        raise _ambiguous(nearest)
    return nearest[0]


def _ambiguous(baselines: list[ReportRow]) -> UserError:
    labels = "".join(f"\n  {row.label}" for row in baselines)
    return UserError(f"--against fits several rows. Give one of these, in quotes:{labels}")


def _gaps(row: ReportRow, baseline: ReportRow, benchmark: Benchmark, measure: Measure) -> dict[str, list[float]]:
    every_row = [group.results for group in benchmark.groups]  # They decide which columns there are.
    theirs = {(record.seed, record.variant): record.results for record in baseline.records}
    gaps: dict[str, list[float]] = {}
    for seed in row.seeds:
        paired = [record for record in row.records if record.seed == seed and (seed, record.variant) in theirs]
        if not paired:
            continue
        both = [record.results for record in paired], [theirs[seed, record.variant] for record in paired]
        *_, own, other = measure([*every_row, *both])[1]
        for name in own:
            if own[name] and other[name]:
                gaps.setdefault(name, []).append(own[name][0] - other[name][0])
    return gaps
