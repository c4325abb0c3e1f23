"""Labelling images with the model of a finished run. It needs only the run folder: no data, no model hub."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedshift.common.config.reading import FileSettings, Reading
from fedshift.common.config.stored import config_of_run
from fedshift.common.errors import UserError, suggest
from fedshift.common.evaluation.calibration import Calibration
from fedshift.common.evaluation.familiarity import Familiarity
from fedshift.common.names import match_domain
from fedshift.common.networks.axes import hide_classes
from fedshift.common.networks.with_site_head import WithSiteHead
from fedshift.common.protocol.records import Tensors, mismatch
from fedshift.common.results.predictions import Prediction, labelled
from fedshift.common.storage import migrations
from fedshift.common.storage.model_file import load_model
from fedshift.common.storage.run_folder import RunFolder
from fedshift.common.storage.tensor_files import load_groups, load_tensors
from fedshift.common.text import shown
from fedshift.common.training.devices import pick_device
from fedshift.common.training.images import Images
from fedshift.common.training.normalisation import measure_statistics
from fedshift.common.training.pixels import centre_crop, stored_side
from fedshift.datasets.audit.non_samples import suspect_masks
from fedshift.datasets.images.decode import decode_each, name_unreadable
from fedshift.datasets.images.frames import in_frames
from fedshift.datasets.images.pooling import by_file
from fedshift.datasets.reading import file_types
from fedshift.datasets.reading.file_index import FileIndex
from fedshift.datasets.reading.items import Item
from fedshift.datasets.tables.manifest import listed_images
from fedshift.strategies import find_method

_BATCH = 32


class Labelling(NamedTuple):
    predictions: list[Prediction]
    probabilities: dict[str, list[float]]  # by class
    remarks: list[str]  # what was not labelled, and why
    distances: list[float]  # from the training images, if they were asked for


class Predictor:
    """`site` says whose head and weights, where sites have their own. With `any_site`, that is left for later.

    With `task`, counted from 1, the model is that from the end of that task.
    """

    def __init__(
        self, run: Path, device: str = "auto", site: str | None = None, any_site: bool = False, task: int | None = None
    ) -> None:
        self.folder = folder = RunFolder(run.absolute())
        if not folder.config.is_file():
            raise UserError(f"{run} is not a run folder: it has no {folder.config.name}.")
        if not folder.model.is_file():
            raise UserError(f"The run in {run} has not finished. Continue it with --resume.")
        config = config_of_run(folder.path, find_method)
        weights, header = load_model(folder.model if task is None else _model_after(folder, task))
        self.config = config
        self.method = config.method
        self.settings = config.settings
        self.classes = header.classes
        self.device = pick_device(device)
        self.header = header
        self.calibration = header.calibration or Calibration()
        self.local = header.local
        if task and self.local:
            raise UserError("The sites keep only their last weights, so an earlier task's model is not whole.")
        _, self.backbone, self.model = config.build(self.classes, header.architecture)
        untrained = self.model.state_dict()
        self._untrained = {name: untrained[name].clone() for name in self.local if name in untrained}
        if problem := mismatch(weights | self._untrained, untrained):
            raise UserError(f"{folder.model} does not fit the network that {folder.config.name} describes: {problem}.")
        self.model.load_state_dict(weights | self._untrained)
        self.model.to(self.device).eval()
        hide_classes(self.model, config.settings.awaited((task or len(config.settings.domains)) - 1))
        if self.backbone.frozen is not None:
            self.backbone.frozen.load_state_dict(load_tensors(folder.frozen)[0])
            self.backbone.frozen.to(self.device)
        self._use_head(folder.head)
        if not any_site:
            self.use_site(site or config.settings.target)

    @cached_property
    def summary(self) -> Tensors | None:
        """The sums of the training images' features."""
        if self.folder.summary.exists():
            return load_tensors(self.folder.summary)[0]
        if self.method.server.closed_form and self.folder.checkpoint.exists():
            return migrations.summary_in(load_groups(self.folder.checkpoint)[0])
        return None

    @property
    def sites(self) -> list[str]:
        """Those that have weights, a head or a threshold of their own."""
        own = self.folder.sites_with_weights() if self.local else self.folder.sites_with_heads()
        return sorted({*own, *self.header.site_calibrations})

    def use_site(self, site: str | None) -> None:
        if self.local:
            self.model.load_state_dict(_weights_of_site(self.folder, site), strict=False)
        if named := match_domain(site or "", self.header.site_calibrations):
            self.calibration = self.header.site_calibrations[named]
            self._use_head(self.folder.head_of(named))
        elif site and self.settings.site_heads and not self.folder.head.exists():
            self._use_head(self._head_of(site))

    def use_the_shared_head(self) -> None:
        self.calibration = self.header.calibration or Calibration()
        self._use_head(self.folder.head)

    def use_unseen_site(self, images: Images) -> None:
        self.use_the_shared_head()
        if self.local:
            self.model.load_state_dict(self._untrained, strict=False)
            self.method().start_local_weights(self.model)
            measure_statistics(self.model, self.local, images)

    def _head_of(self, asked: str) -> Path:
        """A site that has trained alone, or not at all, has the shared model."""
        sites = self.folder.sites_with_heads()
        if site := match_domain(asked, sites):
            return self.folder.head_of(site)
        if match_domain(asked, [self.settings.hold_out or ""]) or (not sites and len(self.settings.domains) == 1):
            return self.folder.head
        hint = suggest(asked, sites) if sites else "A real site has its own, and `adapt --labelled` fits another."
        raise UserError(f"{self.folder.path} has no head of a site '{asked}'. {hint}")

    def _use_head(self, file: Path) -> None:
        """`classifier` gives the logits. It is `model` itself, unless that file exists."""
        self.head_file = file if file.exists() else None
        self.classifier = WithSiteHead(self.model, self.method, file).to(self.device) if self.head_file else self.model

    def prepare(self, pixels: np.ndarray) -> Tensor:
        """The model's input for decoded images."""
        return self.backbone.prepare(centre_crop(torch.from_numpy(pixels), self.settings.image_size).to(self.device))

    @torch.no_grad()
    def logits(self, paths: Sequence[Path], batch_size: int = _BATCH, skipped: dict[str, str] | None = None) -> Tensor:
        """Unreadable files are an error, unless there is a `skipped` to note them in. They then have no row."""
        return torch.cat([self.classifier(x).cpu() for x in self._batches(paths, batch_size, skipped)])

    @torch.no_grad()
    def _logits_and_distances(self, paths: Sequence[Path], skipped: dict[str, str] | None) -> tuple[Tensor, Tensor]:
        if self.summary is None:
            raise UserError(
                f"Unfamiliar images cannot be told without {self.folder.summary}. A run writes it if its method is "
                "closed-form, or with --set evidence=true; a finished run can be resumed with that setting."
            )
        familiarity = Familiarity(self.summary)
        logits = []
        distances = []
        for x in self._batches(paths, _BATCH, skipped):
            logits.append(self.classifier(x).cpu())
            distances.append(familiarity.distances(self.method().features_of(self.model, x)))
        return torch.cat(logits), torch.cat(distances)

    def _batches(self, paths: Sequence[Path], size: int, skipped: dict[str, str] | None) -> Iterator[Tensor]:
        images = self._decode(paths, skipped)
        while batch := list(islice(images, size)):
            yield self.prepare(np.stack(batch))

    def probabilities(self, paths: Sequence[Path], batch_size: int = _BATCH) -> Tensor:
        return self.calibration.probabilities(self.logits(paths, batch_size))

    def predict(self, paths: Sequence[Path]) -> list[Prediction]:
        frames = in_frames(paths, self.settings.frames)
        files, logits = by_file(frames, self.logits(frames))
        return labelled(files, self.classes, *self.calibration.decide(logits))

    def predict_files(self, given: Sequence[Path], files: FileSettings, with_distances: bool = False) -> Labelling:
        """For images, folders and manifests."""
        file_index = FileIndex(Reading(**files.model_dump()))
        paths = find_images(file_index, given)
        skipped: dict[str, str] = {}
        noted = skipped if files.skip_unreadable else None
        if with_distances:
            logits, distances = self._logits_and_distances(paths, noted)
        else:
            logits = self.logits(paths, skipped=noted)
            distances = torch.empty(0)
        read = [path for path in paths if str(path) not in skipped]
        if with_distances:
            distances = by_file(read, distances)[1]
        read, logits = by_file(read, logits)
        probabilities, labels = self.calibration.decide(logits)
        predictions = labelled(read, self.classes, probabilities, labels)
        by_class = dict(zip(self.classes, probabilities.T.tolist(), strict=True))
        return Labelling(predictions, by_class, remarks_on(file_index, paths, skipped), distances.tolist())

    def _decode(self, paths: Sequence[Path], skipped: dict[str, str] | None) -> Iterator[np.ndarray]:
        """By the pixel rule and the fit that the model was trained with."""
        side = stored_side(self.settings.image_size, self.settings.augment)
        unreadable = {}
        for path, result in zip(paths, decode_each(paths, side, self.settings), strict=True):
            if isinstance(result, str):
                unreadable[str(path)] = result
            elif skipped is not None or not unreadable:
                yield result
        if unreadable.keys() == set(map(str, paths)):
            raise UserError(name_unreadable(unreadable))
        if skipped is not None:
            skipped |= unreadable
        elif unreadable:
            raise UserError(f"{name_unreadable(unreadable)}\nTo label the others, use --set skip-unreadable=true.")


def _model_after(folder: RunFolder, task: int) -> Path:
    if (file := folder.task_model(task - 1)).is_file():
        return file
    tasks = sorted(int(path.stem.removeprefix("task-")) for path in folder.path.glob("task-[0-9]*.safetensors"))
    hint = f"It has those of the tasks {', '.join(map(str, tasks))}." if tasks else "Only an incremental run has any."
    raise UserError(f"{folder.path} has no model of task {task}. {hint}")


def _weights_of_site(folder: RunFolder, asked: str | None) -> Tensors:
    if not (sites := folder.sites_with_weights()):
        raise UserError(
            f"Part of the model in {folder.path} never left the sites. Each site has its whole model in the runs/ "
            "folder of its state."
        )
    if asked is None and len(sites) > 1:
        raise UserError(f"Each site has its own version of this model, so name one with --site. {suggest('', sites)}")
    if (site := match_domain(asked or sites[0], sites)) is None:
        raise UserError(f"This run has no site '{asked}'. {suggest(str(asked), sites)}")
    return load_tensors(folder.weights_of(site))[0]


def remarks_on(file_index: FileIndex, paths: Sequence[Path], unreadable: dict[str, str]) -> list[str]:
    """What the user should know of the files that `find_images` has found."""
    file_index.passed_over[file_types.UNREADABLE] += unreadable
    remarks = [*file_index.notes, *filter(None, [suspect_masks({"": [Item(str(path), None) for path in paths]})])]
    if unreadable:
        remarks.append(name_unreadable(unreadable))
    if passed_over := file_index.passed_over.describe():
        remarks.append(passed_over)
    return remarks


def find_images(file_index: FileIndex, given: Sequence[Path]) -> list[Path]:
    """A folder stands for every image at any depth below it. Its layout does not matter, since no label is read.

    A file of several frames stands for those that are read.
    """
    found: list[str] = []
    for path in given:
        if not path.exists():
            raise UserError(f"{shown(path)} does not exist.")
        if path.is_dir():
            file_index.roots.append(path)
            images = file_index.images_below(path)
        else:
            images = listed_images(file_index, path) if path.suffix.lower() in file_types.TABLES else [str(path)]
        if not images:
            file_index.account(set(found), file_types.UNLISTED)
            raise UserError(f"There are no images in {shown(path)}. {file_index.passed_over.describe()}".strip())
        found += images
    file_index.account(set(found), file_types.UNLISTED)
    return in_frames([Path(path) for path in found], file_index.reading.frames)
