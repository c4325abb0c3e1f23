"""A site with its own images: its report, its folder for each run, and its log of what it sent."""

import json
import shutil
import sys
import traceback
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message

from fedshift.client_app.node import Node
from fedshift.client_app.order import Order
from fedshift.client_app.site import Site
from fedshift.common.activity import activity
from fedshift.common.config.resolve import Config
from fedshift.common.errors import UserError
from fedshift.common.files import write_atomically
from fedshift.common.record.folder import RunFolder
from fedshift.common.record.model_file import ModelHeader, save_model
from fedshift.common.record.predictions import as_csv, labelled
from fedshift.common.record.tensor_files import save_tensors
from fedshift.common.scores.calibration import Calibration
from fedshift.common.sites import Charter, SiteReport, Software
from fedshift.common.wire import Tensors, layout_of
from fedshift.datasets.decode import name_unreadable
from fedshift.datasets.site_data import SiteData, describe_site

SENT_LOG = "sent.jsonl"
_LOG_VERSION = 1


class RealSite(Site):
    """Until there is a charter, it can only report."""

    def __init__(self, node: Node, config: Config) -> None:
        super().__init__(config)
        self.node = node
        self.charter: Charter | None = None
        activity.begin("reading its images")
        try:
            self.data = SiteData(node.site, node.data, node.domains, config.settings)
        except UserError as error:  # File names may identify people, so they stay here.
            print(f"Error: {error}", file=sys.stderr)
            raise UserError("its images cannot be read; its own log says why") from None
        print(*describe_site(self.data.dataset), sep="\n", flush=True)
        if self.data.skipped:
            print(f"Warning: {name_unreadable(self.data.skipped)}", file=sys.stderr)

    def join(self, config: Config, charter: Charter) -> None:
        """`config` now has the domains and the target that the server has agreed."""
        node = self.node
        node.check_role(config.settings)
        if charter.images.get(node.site) != self.data.fingerprint():
            raise UserError("its images or labels have changed since this run began")
        self.corpus, holdings = self.data.join(charter.classes, config.settings)
        self.config, self.charter, self.population = config, charter, {node.site: holdings}
        self.folder = RunFolder(node.state / "runs" / charter.run)

    def describe(self) -> dict[str, Any]:
        backbone = self.backbone
        report = SiteReport(
            **Software.own().model_dump(),
            name=self.node.site,
            role=self.node.role,
            domains=self.data.report(),
            images=self.data.fingerprint(),
            frozen=backbone.fingerprint if backbone.frozen else "",
            passed_over=self.data.dataset.passed_over.count(),
            lost=self.data.dataset.account(self.data.classes).lost,
        )
        return {"report": report.model_dump_json()}

    def store(self, asked: Path) -> Path:
        return self._store

    @cached_property
    def _store(self) -> Path:
        assert self.charter is not None
        if self.charter.earlier_run and not self.folder.sites.exists():
            earlier = RunFolder(self.folder.path.with_name(self.charter.earlier_run)).sites
            if earlier.is_dir():
                shutil.copytree(earlier, partial := self.folder.path / "sites.partial", dirs_exist_ok=True)
                partial.rename(self.folder.sites)
        return self.folder.sites

    def keep(self, order: Order, weights: Tensors) -> None:
        """Write a folder that `fedshift predict` opens, and at the target, a label for each of its images."""
        model, backbone, classes = self.own_model(order, weights), self.backbone, self.corpus.classes
        activity.begin("keeping the final model")
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self.folder.write_config(self.config.as_table())
        if backbone.frozen:
            save_tensors(self.folder.frozen, backbone.frozen.state_dict())
        header = ModelHeader(classes=classes, architecture=backbone.architecture, calibration=order.calibration)
        save_model(self.folder.model, weights | self.local_part(model.state_dict()), header)
        if self.node.site == self.config.settings.target:
            images = self.images({name: np.arange(len(paths)) for name, paths in self.data.paths.items()}, False)
            paths = [Path(path) for paths in self.data.paths.values() for path in paths]
            probabilities, labels = (order.calibration or Calibration()).decide(images.outputs(model))
            write_atomically(
                self.folder.path / "predictions.csv", as_csv(labelled(paths, classes, probabilities, labels))
            )


def discreet(error: Exception) -> str:
    """What the server may know of a crash. The traceback could quote file names or values."""
    traceback.print_exception(error)
    return f"{type(error).__name__}; its own log has the details"


def log_reply(node: Node, order: dict[str, Any], reply: Message) -> None:
    """Called before a reply leaves. If the log cannot be written, nothing is sent."""
    entry: dict[str, Any] = {"format_version": _LOG_VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds")}
    entry |= {"run": json.loads(order.get("charter", "{}")).get("run"), "round": order.get("server-round")}
    entry["stage"] = order.get("stage") or reply.metadata.message_type
    if reply.has_error():
        entry["error"] = reply.error.reason
    else:
        entry["records"] = [
            {
                "kind": kind,
                "bytes": record.count_bytes(),
                "shapes": {name: shape for name, _, shape in layout_of(record)},
            }
            for kind, record in reply.content.array_records.items()
        ]
        small: tuple[Any, ...] = (*reply.content.metric_records.values(), *reply.content.config_records.values())
        entry["values"] = {key: value for record in small for key, value in record.items()}
    node.state.mkdir(parents=True, exist_ok=True)
    with (node.state / SENT_LOG).open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
