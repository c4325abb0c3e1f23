"""Lay out build/typing/fedshift as links, so that mypy and editors see the package as a wheel has it."""

import shutil
from pathlib import Path

root = Path(__file__).resolve().parent.parent
package = root / "build" / "typing" / "fedshift"
shutil.rmtree(package, ignore_errors=True)
package.mkdir(parents=True)
folders = [root / name for name in ("common", "datasets", "strategies", "server_app", "client_app")]
for source in [*(root / "fedshift").iterdir(), *folders]:
    if source.name != "__pycache__":
        (package / source.name).symlink_to(source)
