"""A site with its own images: its report, and its folder for each run."""

import shutil
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.client_app.node import Node
from fedshift.client_app.order import Order
from fedshift.client_app.privacy.identity import SiteIdentity
from fedshift.client_app.privacy.ledgers import Release, Salt
from fedshift.client_app.privacy.releases import Releases
from fedshift.client_app.site import Site
from fedshift.common.activity import activity
from fedshift.common.config.config import Config
from fedshift.common.errors import UserError
from fedshift.common.files import write_atomically
from fedshift.common.names import match_domain
from fedshift.common.privacy.noise import multiplier
from fedshift.common.record.folder import RunFolder
from fedshift.common.record.model_file import ModelHeader, save_model
from fedshift.common.record.predictions import as_csv, labelled
from fedshift.common.record.tensor_files import save_tensors
from fedshift.common.record.trained_images import load_trained, save_trained
from fedshift.common.roster import CHANGED_IMAGES
from fedshift.common.scores.calibration import Calibration
from fedshift.common.sites import Charter, SiteReport, Software
from fedshift.common.text import listed
from fedshift.common.wire import Tensors
from fedshift.datasets.decode import name_unreadable
from fedshift.datasets.listing import StoredListing
from fedshift.datasets.pooling import by_file
from fedshift.datasets.population import Holdings
from fedshift.datasets.site_data import SiteData, describe_site

_AGREED = ("domains", "target", "hold-out", "privacy-unit", "class-tasks")  # what the sites' reports complete


class RealSite(Site):
    """Until there is a charter, it can only report."""

    def __init__(self, node: Node, config: Config, run: str | None = None) -> None:
        """`run` names a run that has been agreed, of which the site may have a listing."""
        super().__init__(config)
        self.node = self.policy = node
        self.charter: Charter | None = None
        activity.begin("reading its images")
        try:
            salt = Salt.lasting(node.private_folder) if config.settings.epsilon else ""
            self._listing = StoredListing.read(self._folder_of(run).listing) if run else None
            self.data = SiteData(node.site, node.data, node.domains, config.settings, salt, self._listing)
        except UserError as error:  # File names may identify people, so they stay here.
            print(f"Error: {error}", file=sys.stderr)
            raise UserError("its images cannot be read; its own log says why") from None
        print(*describe_site(self.data.dataset), sep="\n", flush=True)
        if self.data.skipped:
            print(f"Warning: {name_unreadable(self.data.skipped)}", file=sys.stderr)

    def join(self, config: Config, charter: Charter, terms: str) -> None:
        """`config` now has the domains and the target that the server has agreed."""
        node = self.node
        node.check_role(config.settings)
        before = self.config.as_table()
        now = config.as_table()
        fixed = (before.keys() | now.keys()) - set(_AGREED)
        if changed := [key for key in fixed if before.get(key) != now.get(key)]:
            raise UserError(f"the server has changed '{min(changed)}' since this site read its images")
        self.run_name, self.terms = charter.run, terms
        if config.settings.secure_aggregation:
            self.identity = self._identity()
        if node.max_epsilon and self._has_groups and config.settings.privacy_unit != "group":
            raise UserError("its budget is for its groups, so the run needs privacy-unit=group")
        if charter.images.get(node.site) != self.data.fingerprint():
            listing = self.data.listing(config.settings, Holdings())
            differences = self._listing.differences(listing) if self._listing else []
            print(listed(f"Error: {CHANGED_IMAGES}", differences), file=sys.stderr)
            raise UserError("its images or labels have changed since this run began; its own log says which")
        self.corpus, holdings = self.data.join(charter.classes, config.settings)
        self.config = config
        self.charter = charter
        self.population = {node.site: holdings}
        self.folder = self._folder_of(charter.run)
        self._store_listing(self.data.listing(config.settings, holdings), charter.earlier_run)

    def _store_listing(self, listing: StoredListing, earlier_run: str | None) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder.listing, listing.as_bytes())
        inherited = load_trained(self._folder_of(earlier_run).trained) if earlier_run else {}
        save_trained(self.folder.trained, inherited, listing.trained())

    def _folder_of(self, run: str) -> RunFolder:
        return RunFolder(self.node.state / "runs" / run)

    @property
    def _has_groups(self) -> bool:
        return any(domain.groups is not None for domain in self.data.domains.values())

    def _identity(self) -> SiteIdentity:
        if self.node.bundle is None:
            raise UserError("it has no bundle, and so no key for secure aggregation")
        return SiteIdentity(self.node.site, self.node.bundle)

    def own_names(self, domains: Iterable[str]) -> list[str]:
        return [match_domain(name, self.data.domains) or name for name in domains]

    def private_folder(self, order: Order) -> Path:
        return self.node.private_folder

    def _refuse_a_hopeless_run(self) -> None:
        """Before the run begins, at the least that it can cost. Each release is checked again."""
        settings, node = self.config.settings, self.node
        if not (settings.epsilon and node.max_epsilon) or node.role == "target":
            return
        is_spared = any(
            match_domain(name or "", [node.site, *self.data.domains]) for name in (settings.target, settings.hold_out)
        )
        may_use_fewer_domains = settings.domains and len(self.data.domains) > 1
        pays_by_task = self._has_groups and self.config.scenario.has_tasks
        if not (is_spared or may_use_fewer_domains or pays_by_task):
            sharers = settings.min_group if settings.secure_aggregation else 1
            cost = sharers / min(sharers, node.noise_sharers) / multiplier(settings.epsilon, settings.delta) ** 2
            least = Release(run="", domains=list(self.data.domains), by_group=self._has_groups, cost=cost)
            Releases(node.private_folder, node, "").charge("", least)

    def describe(self) -> dict[str, Any]:
        self._refuse_a_hopeless_run()
        backbone = self.backbone
        domains = self.data.report()
        if self.node.withholds_scores:
            domains = {name: report.model_copy(update={"scored": 0}) for name, report in domains.items()}
        report = SiteReport(
            **Software.own().model_dump(),
            name=self.node.site,
            role=self.node.role,
            domains=domains,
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
            earlier = self._folder_of(self.charter.earlier_run).sites
            if earlier.is_dir():
                partial = self.folder.path / "sites.partial"
                shutil.copytree(earlier, partial, dirs_exist_ok=True)
                partial.rename(self.folder.sites)
        return self.folder.sites

    def keep_summary(self, summary: Tensors) -> None:
        save_tensors(self.folder.summary, summary)

    def keep(self, order: Order, weights: Tensors) -> None:
        """Write a folder that `fedshift predict` opens, and at the target, a label for each of its images."""
        model = self.own_model(order, weights)
        backbone = self.backbone
        classes = self.corpus.classes
        activity.begin("keeping the final model")
        self.folder.write_config(self.config.as_table())
        if backbone.frozen:
            save_tensors(self.folder.frozen, backbone.frozen.state_dict())
        header = ModelHeader(classes=classes, architecture=backbone.architecture, calibration=order.calibration)
        save_model(self.folder.model, weights | self.local_part(model.state_dict()), header)
        if self.node.site == self.config.settings.target:
            images = self.images({name: np.arange(len(paths)) for name, paths in self.data.paths.items()}, False)
            paths = [Path(path) for paths in self.data.paths.values() for path in paths]
            files, logits = by_file(paths, images.outputs(model))
            probabilities, labels = (order.calibration or Calibration()).decide(logits)
            write_atomically(self.folder.predictions, as_csv(labelled(files, classes, probabilities, labels)))
