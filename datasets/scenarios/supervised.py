"""What the scenarios share in which every domain has labels: a held-out domain, and clients that the data names."""

import numpy as np

from fedshift.common.config.settings import Settings
from fedshift.common.errors import UserError, suggest
from fedshift.common.names import match_domain
from fedshift.common.text import shown
from fedshift.common.training.seeds import generator
from fedshift.datasets.partition.clients import Partitioner, Split
from fedshift.datasets.partition.corpus import Corpus
from fedshift.datasets.partition.domain import Domain
from fedshift.datasets.partition.label_skew import with_held_out_images
from fedshift.datasets.partition.splitter import Splitter


class SupervisedPartitioner(Partitioner):
    def settled(self, corpus: Corpus) -> Settings:
        settings = super().settled(corpus)
        if names_clients(corpus) and (settings.clients_per_domain or settings.label_skew or settings.partitioner):
            raise UserError("The data names each image's client. To cut the domains anew, set client-column=none.")
        if (asked := settings.hold_out) is None:
            return settings
        if (hold_out := match_domain(asked, corpus.domains)) is None:
            raise UserError(f"There is no domain '{asked}' to hold out. {suggest(asked, corpus.domains)}")
        if hold_out in corpus.earlier:
            raise UserError(f"'{hold_out}' cannot be held out: the run in --init-from has learnt it.")
        if corpus.domains.keys() <= {hold_out, *corpus.earlier}:
            raise UserError(f"With '{hold_out}' held out, no domain is left to train on.")
        return settings.model_copy(update={"hold_out": hold_out})

    def _unseen(self, name: str, domain: Domain, splitter: Splitter) -> Split:
        """With `folds`, a domain that is held out is scored on the same images as it would be otherwise."""
        scored = splitter.test_split(name, domain)[1] if self.settings.folds else np.arange(len(domain.labels))
        if self.settings.folds and self.settings.validation:
            scored = splitter.split(name, domain).scored
        return Split(scored[:0], scored, scored[:0])

    def _named_clients(self, name: str, domain: Domain, split: Split) -> dict[str, Split]:
        """A domain that names none is one client. Held-out images without one follow the clients' mixes of classes."""
        if (owners := domain.clients) is None:
            return {name: split}
        if nameless := (owners[split.train] == "").sum():
            raise UserError(f"{nameless} training image(s) of '{name}' have no client. Fill in that column.")
        names = np.unique(owners[owners != ""]).tolist()
        named = [Split(*(rows[owners[rows] == client] for rows in split)) for client in names]
        rest = Split(*(rows[owners[rows] == ""] for rows in split))
        rng = generator(self.settings.seed, "named clients", name)
        dealt = with_held_out_images(domain, rest, [part.train for part in named], rng)
        clients = {}
        for client, own, more in zip(names, named, dealt, strict=True):
            if len(own.train) == 1:
                raise UserError(f"The client '{shown(client)}' has 1 training image of '{name}'; it needs 2 or more.")
            clients[client] = Split(*map(np.union1d, own, more))
        return clients

    def _remarks_on_patients(self, corpus: Corpus) -> list[str]:
        if not (shared := _shared_groups(corpus)):
            return []
        if self._has_shared_patients(corpus):
            return [f"{shared} group(s) occur at more than one site. None is trained on where another site scores it."]
        return [
            f"{shared} group name(s) occur at more than one site. Each site splits its own images, so if these "
            "are the same patients, they may be trained on at one site and scored at another."
        ]

    def _has_shared_patients(self, corpus: Corpus) -> bool:
        """Sites that each number their own patients share most names. A few shared names are the same patients."""
        fewest = min(map(len, _groups_by_site(corpus)), default=0)
        return 0 < 2 * _shared_groups(corpus) < fewest and "parted-groups" not in self.settings.allow


def names_clients(corpus: Corpus) -> bool:
    return any(domain.clients is not None for domain in corpus.domains.values())


def _groups_by_site(corpus: Corpus) -> list[np.ndarray]:
    return [np.unique(domain.groups) for domain in corpus.domains.values() if domain.groups is not None]


def _shared_groups(corpus: Corpus) -> int:
    groups = _groups_by_site(corpus)
    return int((np.unique(np.concatenate(groups), return_counts=True)[1] > 1).sum()) if groups else 0


def without_scored_patients(corpus: Corpus, splits: dict[str, Split]) -> dict[str, Split]:
    """Each site's own split stays, so that it is scored on the same images with the others as without them."""
    groups = {name: domain.groups for name, domain in corpus.domains.items() if domain.groups is not None}
    scored = np.concatenate([each[splits[name].scored] for name, each in groups.items()])
    kept = {name: splits[name].train[~np.isin(each[splits[name].train], scored)] for name, each in groups.items()}
    return splits | {name: splits[name]._replace(train=train) for name, train in kept.items()}
