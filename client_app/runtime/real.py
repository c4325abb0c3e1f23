"""A site with its own images: its report, and its folder for each run."""

import hmac
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.identity import SiteIdentity
from fedshift.client_app.privacy.ledgers import Salt
from fedshift.client_app.privacy.patients import without_rare_classes
from fedshift.client_app.privacy.releases import Occasion, Releases
from fedshift.client_app.privacy.sent_log import SENT_LOG
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.config.config import Config
from fedshift.common.config.request import Request
from fedshift.common.errors import RefusalError, UserError
from fedshift.common.names import match_domain
from fedshift.common.plugins.trusted_code import check_code
from fedshift.common.privacy.noise import tasks_of
from fedshift.common.privacy.rules import meanings_of, protected_stages, shares_noise
from fedshift.common.protocol.activity import activity
from fedshift.common.protocol.records import Tensors
from fedshift.common.protocol.roster import CHANGED_IMAGES
from fedshift.common.protocol.site_messages import DomainReport, RunPlan, SiteReport, Software
from fedshift.common.results.trained_images import load_trained, save_trained
from fedshift.common.storage import migrations
from fedshift.common.storage.files import make_private, write_atomically
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import save_groups, save_tensors
from fedshift.common.text import listed
from fedshift.common.training.pixels import stored_side
from fedshift.common.training.seeds import derive
from fedshift.datasets.images.decode import name_unreadable
from fedshift.datasets.partition.clients import Holdings, Rows, count
from fedshift.datasets.partition.site_data import SiteData, describe_site
from fedshift.datasets.patients.personal_names import refuse_personal_names
from fedshift.datasets.reading.dataset import Dataset
from fedshift.datasets.reading.listing import StoredListing

_AGREED = ("domains", "target", "hold-out", "privacy-unit", "class-tasks")  # what the sites' reports complete
_FIXED_COUNT = 1000  # the training images that a site with a budget claims for each domain
_DISK_RESERVE = 10**9  # bytes


@contextmanager
def keeping_file_names_here() -> Iterator[None]:
    """They may identify people."""
    try:
        yield
    except RefusalError:
        raise
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise RefusalError("its images cannot be read; its own log says why") from None


class RealRuntime(ClientRuntime):
    """Until there is a run plan, it can only report."""

    def __init__(self, node: SiteConfig, config: Config, run: str | None = None) -> None:
        """`run` names a run that has been agreed, of which the site may have a listing."""
        super().__init__(config)
        self.node = self.policy = node
        self.run_plan: RunPlan | None = None
        activity.begin("reading its images")
        make_private(node.state)
        if run is None and shutil.disk_usage(node.state).free < _DISK_RESERVE:
            raise RefusalError("its disk has no room for another run")
        self._salt = Salt.lasting(node.private_folder)
        with keeping_file_names_here():
            self._listing = StoredListing.read(self._folder_of(run).listing) if run else None
            self.data = SiteData(node.site, node.data, node.domains, config.settings, self._listing, self._check_files)
        if config.settings.epsilon:
            self.data.salt_the_hash_splits(self._salt)
        print(*describe_site(self.data.dataset), sep="\n", flush=True)
        if self.data.skipped:
            print(f"Warning: {name_unreadable(self.data.skipped)}", file=sys.stderr)

    def _check_files(self, dataset: Dataset) -> None:
        """Before any is decoded."""
        settings = self.config.settings
        refuse_personal_names(self.node.site, dataset.labels, self.node.names)
        pixels = sum(map(len, dataset.domains.values())) * 3 * stored_side(settings.image_size, settings.augment) ** 2
        if pixels > self.node.max_cache_gb * 1e9:
            raise RefusalError("at this image-size, its images would pass its max-cache-gb")

    def join(self, config: Config, run_plan: RunPlan, terms: str) -> None:
        """`config` now has the domains and the target that the server has agreed."""
        node = self.node
        node.check_role(config.settings)
        before = self.config.as_table()
        now = config.as_table()
        fixed = (before.keys() | now.keys()) - set(_AGREED)
        if changed := [key for key in fixed if before.get(key) != now.get(key)]:
            raise RefusalError(f"the server has changed '{min(changed)}' since this site read its images")
        self.run_name, self.terms = run_plan.run, terms
        if node.max_epsilon and self._has_groups and config.settings.privacy_unit != "group":
            raise RefusalError("its budget is for its groups, so the run needs privacy-unit=group")
        if run_plan.images.get(node.site) != self._published(self.data.fingerprint()):
            listing = self.data.listing(config.settings, Holdings())
            differences = self._listing.differences(listing) if self._listing else []
            print(listed(f"Error: {CHANGED_IMAGES}", differences), file=sys.stderr)
            raise RefusalError("its images or labels have changed since this run began; its own log says which")
        self.corpus, holdings = self.data.join(run_plan.classes, config.settings)
        self.config = config
        self.run_plan = run_plan
        self.population = {node.site: holdings}
        self.check_budget(config.settings.min_group if shares_noise(config.settings) else 1)  # at the least
        self.folder = self._folder_of(run_plan.run)
        if not self.folder.model.exists():
            self._store_listing(self.data.listing(config.settings, holdings), run_plan.earlier_run)
        plan = run_plan.plan.describe(meanings_of(config.method), node.site)
        print(f"It takes part in {run_plan.run}, with {config.method.name}.", *plan, sep="\n", flush=True)

    def _store_listing(self, listing: StoredListing, earlier_run: str | None) -> None:
        make_private(self.folder.path)
        write_atomically(self.folder.listing, listing.as_bytes())
        inherited = load_trained(self._folder_of(earlier_run).trained) if earlier_run else {}
        save_trained(self.folder.trained, inherited, listing.trained())
        if earlier_run and (sums := self._folder_of(earlier_run).contributions).is_dir():
            shutil.copytree(sums, self.folder.contributions, dirs_exist_ok=True)

    def _folder_of(self, run: str) -> RunFolder:
        return RunFolder(self.node.state / "runs" / run)

    @property
    def _has_groups(self) -> bool:
        return any(domain.groups is not None for domain in self.data.domains.values())

    def _published(self, fingerprint: str) -> str:
        """Keyed, so that nobody can test a guess of the images against it."""
        if migrations.was_sent_unkeyed(fingerprint, self.node.state / SENT_LOG):
            return fingerprint
        return hmac.digest(self._salt.encode(), fingerprint.encode(), "sha256").hex()[:32]

    def identity(self) -> SiteIdentity:
        return SiteIdentity(self.node.keyring)

    def check_announced(self, records: Iterable[str], task: int) -> None:
        assert self.run_plan is not None
        if secret := [name for name in records if not self.run_plan.plan.lets_out(name, self.node.site, task)]:
            raise RefusalError(f"the server did not say before the run that '{min(secret)}' would go unmasked")

    def check_unfinished(self) -> None:
        if self.folder.model.exists():
            raise RefusalError("it has the final model of a run with this name already")

    def keyed(self, units: np.ndarray) -> np.ndarray:
        """Otherwise a known image's weights could be found in the resamples."""
        return np.array([derive(self._salt, "resample", unit) for unit in units.tolist()], dtype=np.uint64)

    def count_to_tell(self, rows: Rows) -> int:
        return _FIXED_COUNT * len(rows) if self.node.fixes_its_counts else count(rows)

    def fit_to_train(self, rows: Rows, is_masked: bool) -> Rows:
        """Noise hides a rare class, and so do the other sites that have it in a masked sum."""
        assert self.run_plan is not None
        if self.config.settings.epsilon:
            return rows
        hidden = self.run_plan.common_classes if is_masked and not self._sends_its_own() else ()
        return without_rare_classes(self.corpus, rows, self.node.min_cell, hidden)

    def _sends_its_own(self) -> bool:
        """Whether a record goes unmasked beside the masked ones."""
        return any(sent.reduce == "gather" for sent in self.config.method.sends.values())

    def keep_own_sums(self, task: int, records: dict[str, Tensors]) -> None:
        self.folder.contributions.mkdir(exist_ok=True)
        save_groups(self.folder.own_sums(self.run_name, task), records, site=self.node.site)

    def trust_the_code(self) -> None:
        """So that the delivered model opens here."""
        check_code(Request([self.config.settings.model_dump(include={"method", "backbone"})]))

    def own_names(self, domains: Iterable[str]) -> list[str]:
        return [match_domain(name, self.data.domains) or name for name in domains]

    def private_folder(self, request: MessageConfig) -> Path:
        return self.node.private_folder

    def run_folder(self, request: MessageConfig) -> RunFolder:
        return self.folder

    def check_budget(self, sharers: int) -> None:
        settings, node = self.config.settings, self.node
        if not (settings.epsilon and node.max_epsilon) or node.site == settings.target:
            return
        first_rounds = []
        for task, stage in product(tasks_of(settings), protected_stages(self.config.method)):
            rows = self.rows_for(node.site, task, stage.to)
            if rows and not self.has_too_few(rows):
                first_rounds.append(Occasion(stage, task, 1, self.own_names(rows)))
        Releases(node.private_folder, node, self.run_name).check_whole_run(first_rounds, settings, sharers)

    def describe(self) -> dict[str, Any]:
        backbone = self.backbone
        node = self.node
        domains = {name: self._as_told(report) for name, report in self.data.report(node.min_shard).items()}
        files = {
            "passed_over": self.data.dataset.passed_over.count(),
            "lost": self.data.dataset.account(self.data.classes).lost,
        }
        report = SiteReport(
            **Software.own().model_dump(),
            name=self.node.site,
            role=self.node.role,
            domains=domains,
            images=self._published(self.data.fingerprint()),
            frozen=backbone.fingerprint if backbone.frozen else "",
            **({} if node.fixes_its_counts else files),
        )
        return {"report": report.model_dump_json()}

    def _as_told(self, report: DomainReport) -> DomainReport:
        changes: dict[str, Any] = {"cut": report.cut and self._published(report.cut)}
        if self.node.withholds_scores:
            changes |= {"scored": 0, "keeps_scores": False}
        if self.node.fixes_its_counts:
            changes["train"] = _FIXED_COUNT if report.train else 0
        return report.model_copy(update=changes)

    def store(self, asked: Path) -> Path:
        return self._store

    @cached_property
    def _store(self) -> Path:
        assert self.run_plan is not None
        if self.run_plan.earlier_run and not self.folder.sites.exists():
            earlier = self._folder_of(self.run_plan.earlier_run).sites
            if earlier.is_dir():
                partial = self.folder.path / "sites.partial"
                shutil.copytree(earlier, partial, dirs_exist_ok=True)
                partial.rename(self.folder.sites)
        return self.folder.sites

    def keep_summary(self, summary: Tensors) -> None:
        save_tensors(self.folder.summary, summary)
