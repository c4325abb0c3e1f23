"""Every kind of file that fedshift stores. Each states its format's version, and the fedshift that wrote it.

To change a format, add a step to its list. Nothing here imports torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedshift.common.errors import UserError
from fedshift.common.storage import migrations
from fedshift.common.storage.migrations import Values
from fedshift.common.version import VERSION


@dataclass(frozen=True)
class Format:
    """The first of the `steps` leads from version 1 to version 2, and so on."""

    steps: list[Callable[[Values, Path], Values]]
    version_key: str = "format_version"
    writer_key: str = "written_by"

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def stamped(self, values: Mapping[str, Any]) -> Values:
        """The values to write."""
        stamp = {self.version_key: self.version, self.writer_key: VERSION}
        return stamp | {key: value for key, value in values.items() if key not in stamp}

    def migrated(self, values: Mapping[str, Any], path: Path) -> Values:
        """The values that were read from `path`, in today's version. The file stays as it is."""
        found = values.get(self.version_key, 1)
        if found not in range(1, self.version + 1):
            raise UserError(
                f"{path} has format version {found!r}; this fedshift reads up to {self.version}. Upgrade it."
            )
        migrated = dict(values)
        for step in self.steps[int(found) - 1 :]:
            migrated = step(migrated, path)
        return migrated | {self.version_key: self.version}


_TOML_KEYS = "format-version", "written-by"

CONFIG = Format([migrations.config_2], *_TOML_KEYS)  # a file of settings that the user names, or a sweep's
RUN_CONFIG = Format([migrations.run_config_2], *_TOML_KEYS)  # config.toml, as part of its run folder
RESULTS = Format([migrations.results_2])
METRICS = Format([migrations.metrics_2])
TENSORS = Format([migrations.tensor_header_2])
ENROLMENT = Format([migrations.enrolment_2])
LISTING = Format([migrations.unchanged])
SWEEP_CELL = Format([migrations.unchanged])

SERVER_BUNDLE = Format([migrations.server_bundle_2], *_TOML_KEYS)
SITE_BUNDLE = Format([migrations.site_bundle_2], *_TOML_KEYS)
LEDGER = Format([migrations.unchanged])

# fedshift writes these for others, and never reads them.
COMPARISON = Format([migrations.unchanged])
DATA_CHECK = Format([migrations.unchanged])
ONNX_METADATA = Format([migrations.unchanged])
SENT_LOG = Format([migrations.unchanged])
