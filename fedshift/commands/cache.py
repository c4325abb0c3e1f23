"""`fedshift cache`: how large the cache is, and pruning it."""

from collections import Counter
from typing import Annotated

import typer

from fedshift.launch.exits import reports_errors

app = typer.Typer(rich_markup_mode=None)

_HOLDS = {
    "archives": "unpacked archives",
    "demo": "the demo's images",
    "extracted": "images from Parquet and other files",
    "frozen": "output of frozen blocks",
    "objects": "images that Python code passed in",
    "pixels": "decoded images",
}


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """Show the size of the cache, or prune it."""
    from fedshift.common.storage.cache import cache_root, entries

    if context.invoked_subcommand:
        return
    sizes = Counter[str]()
    for entry in entries():
        sizes[entry.folder.parent.name.rpartition("-")[0]] += entry.size()
    for kind, size in sizes.most_common():
        print(f"{size / 1e6:>12,.1f} MB  {_HOLDS[kind]}")
    print(f"{sizes.total() / 1e6:>12,.1f} MB  in all, in {cache_root()}")


@app.command()
@reports_errors
def prune(
    unused_for: Annotated[float, typer.Option(metavar="DAYS", min=0, help="Keep what was used since then.")] = 0,
) -> None:
    """Remove entries from the cache. A run makes those that it needs anew."""
    from fedshift.common.storage import cache

    print(f"Freed {cache.prune(unused_for * 86_400) / 1e6:,.1f} MB in {cache.cache_root()}")
