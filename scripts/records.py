"""Keep the small records of finished runs in records/, and rebuild the tables of docs/results.md from them.

Usage: python scripts/records.py [SWEEP_OUT ...]     A sweep's folder should be named after its file.
"""

import re
import sys
from pathlib import Path

import fedshift
from fedshift.common.record.folder import RunFolder
from fedshift.common.record.results import RESULTS_FILE, write_results
from fedshift.report.groups import collect
from fedshift.report.tables import as_markdown, table_of

ROOT = Path(__file__).resolve().parent.parent
RECORDS, PAGE = ROOT / "records", ROOT / "docs/results.md"


def keep(run: fedshift.Run, folder: Path) -> None:
    """Without the path of the data, which says nothing outside the machine that ran it."""
    folder.mkdir(parents=True, exist_ok=True)
    RunFolder(folder).write_config(run.config | {"data": f"../../../data/{run.results['dataset']}"})
    write_results(folder, run.results)


def rebuilt(page: str) -> str:
    """Fill each `<!-- records/NAME -->` block with that folder's tables."""

    def tables(block: re.Match[str]) -> str:
        text = "\n".join(as_markdown(table_of(benchmark)) for benchmark in collect([ROOT / block[1]])[0])
        return f"<!-- {block[1]} -->\n{text}<!-- end -->"

    return re.sub(r"<!-- (records/[\w-]+) -->.*?<!-- end -->", tables, page, flags=re.DOTALL)


if __name__ == "__main__":
    for sweep in map(Path, sys.argv[1:]):
        for run in (fedshift.load(path.parent) for path in sweep.glob(f"*/{RESULTS_FILE}")):
            if run.results["status"] == "completed":
                keep(run, RECORDS / sweep.resolve().name / run.folder.name)
    PAGE.write_text(rebuilt(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
