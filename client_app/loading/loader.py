"""From rows of a corpus to the images that a method sees: cropped, on the device, and through the frozen blocks."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedshift.client_app.loading.feeds import Feeds
from fedshift.client_app.loading.frozen_cache import FrozenCache
from fedshift.client_app.loading.progress import FeatureProgress
from fedshift.client_app.privacy.patients import hash_folds, labels_of, patients_of
from fedshift.common.config.config import Config
from fedshift.common.method import Images
from fedshift.common.models.backbone import Backbone
from fedshift.common.models.fast_frozen import FastFrozen
from fedshift.common.protocol.activity import activity
from fedshift.common.text import some
from fedshift.common.training.devices import pick_device
from fedshift.common.training.pixels import centre_crop, random_crop
from fedshift.datasets.partition.clients import Rows, count
from fedshift.datasets.partition.corpus import Corpus


class Loader:
    corpus: Corpus

    def __init__(self, config: Config) -> None:
        self.config = config
        self.device = pick_device(config.settings.device)
        self.feeds = Feeds.on(self.device)

    @staticmethod
    def for_a_model(config: Config, backbone: Backbone, corpus: Corpus) -> "Loader":
        """One outside a run, on the backbone that a finished model has brought."""
        loader = Loader(config)
        loader.backbone = backbone
        loader.corpus = corpus
        return loader

    @cached_property
    def backbone(self) -> Backbone:
        activity.begin("building the network")
        backbone = self.config.build_backbone()
        if backbone.frozen is not None:
            backbone.frozen.to(self.device)
        return backbone

    def images(self, rows: Rows, labelled: bool, note: Callable[[Hashable, Tensor], None] = lambda *_: None) -> Images:
        names = list(rows)
        flat = np.concatenate(list(rows.values()))
        owners = np.repeat(np.arange(len(names)), [len(part) for part in rows.values()])

        progress = FeatureProgress(some(names), lambda: self._missing(rows))

        def read(index: Tensor) -> Tensor:
            if len(names) == 1:
                return self._stored(names[0], flat[index.numpy()], progress)
            chosen = flat[index.numpy()]
            owner = owners[index.numpy()]
            parts = [self._stored(names[part], chosen[owner == part], progress) for part in np.unique(owner)]
            stored = torch.cat(parts)
            return stored[np.argsort(np.argsort(owner, kind="stable"))]  # back to the order that was asked for

        feed = self.feeds.feed(tuple((name, part.tobytes()) for name, part in rows.items()), read, len(flat))

        def load(index: Tensor, augmented: bool) -> Tensor:
            activity.advance(len(index))
            return feed(index).float() if self.config.settings.caches_frozen else self._prepare(feed(index), augmented)

        balanced = self.config.settings.class_weight == "balanced"
        shown = torch.from_numpy(labels_of(self.corpus, rows)) if labelled else None
        return Images(load, len(flat), shown, feed.ahead, balanced, self._shares(rows), note, partial(self.folds, rows))

    def folds(self, rows: Rows, parts: int) -> Tensor:
        return torch.from_numpy(hash_folds(patients_of(self.corpus, rows), parts))

    def _shares(self, rows: Rows) -> Tensor | None:
        settings = self.config.settings
        if settings.epsilon is None:
            return None
        if settings.privacy_unit != "group":
            return torch.ones(count(rows), dtype=torch.float64)
        _, member, sizes = np.unique(patients_of(self.corpus, rows), return_inverse=True, return_counts=True)
        return torch.from_numpy(1 / sizes[member])

    @cached_property
    def _frozen(self) -> FrozenCache:
        settings = self.config.settings
        blocks = FastFrozen(self.backbone, self.device, settings.cache_precision, alone=bool(settings.epsilon))
        return FrozenCache(blocks, self.device, settings.image_size)

    def _missing(self, rows: Rows) -> int:
        digests = [self.corpus.domains[name].pixels.digests[part] for name, part in rows.items()]
        return self._frozen.missing(np.concatenate(digests))

    def _stored(self, domain: str, rows: np.ndarray, progress: FeatureProgress) -> Tensor:
        pixels = self.corpus.domains[domain].pixels
        if self.config.settings.caches_frozen:
            return self._frozen.read(pixels, rows, progress.computing)
        return torch.from_numpy(pixels.take(rows))

    def _prepare(self, pixels: Tensor, augmented: bool) -> Tensor:
        settings = self.config.settings
        if augmented and settings.augment != "none":
            pixels = random_crop(pixels, settings.image_size, flip=settings.augment == "crop-flip")
        pixels = centre_crop(pixels, settings.image_size)
        if settings.epsilon:  # Rounding depends on the batch's size, and no image may move another.
            return torch.cat([self.backbone.prepare(image) for image in pixels.split(1)])
        return self.backbone.prepare(pixels)
