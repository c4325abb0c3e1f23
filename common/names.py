"""Matching the names of domains and classes, which datasets and sites spell in their own ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from fedshift.common.config.catalogue import CATALOGUE
from fedshift.common.errors import UserError, suggest

_ALIASES = {alias: name for entry in CATALOGUE.values() for alias, name in entry.aliases.items()}


def spelling_key(name: str) -> str:
    """Equal for spellings that differ only in case, Unicode form or the separators between words."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])", "", folded)


def number_key(name: str) -> str:
    """Like `spelling_key`, and also equal for 1 and 1.0, as spreadsheets and data frames write whole numbers."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", spelling_key(name))


def match_domain(name: str, known: Iterable[str]) -> str | None:
    """The known domain that is spelt like `name`, or that some copies of a benchmark call so."""
    known = list(known)

    def alias_key(text: str) -> str:
        return spelling_key(_ALIASES.get(spelling_key(text), text))

    for key in (str, spelling_key, alias_key):
        if same := [other for other in known if key(other) == key(name)]:
            return same[0]
    return None


@dataclass(frozen=True)
class Agreement:
    classes: tuple[str, ...]
    spellings: dict[str, str]  # every spelling that counts -> its class
    notes: list[str]


def agree(held: Mapping[str, Collection[str]], target: str | None = None, fixed: tuple[str, ...] = ()) -> Agreement:
    """`held` has the class names of each domain or site. Unless `fixed` gives the list, all but the target make it.

    The target has no say, since its labels must not influence the model. Names outside the list are left out of
    `spellings`. Names that one holder keeps apart, such as 'a' and 'A', stay apart everywhere.
    """
    sources = {holder: names for holder, names in held.items() if holder != target}
    voters = [fixed] if fixed else list(sources.values())
    apart = {key for names in voters for key, count in Counter(map(number_key, names)).items() if count > 1}
    votes = Counter(name for names in voters for name in names)

    def key(name: str) -> str:
        return f"exactly {name}" if number_key(name) in apart else number_key(name)

    chosen = {key(name): name for name in sorted(votes, key=lambda name: (votes[name], name))}
    spellings = {name: chosen[key(name)] for names in held.values() for name in names if key(name) in chosen}
    notes = [
        f"The class '{name}' is read as '{common}'." for name, common in sorted(spellings.items()) if name != common
    ]
    return Agreement(fixed or tuple(sorted(chosen.values())), spellings, notes)


def check_classes(
    agreement: Agreement, held: Mapping[str, Collection[str]], target: str | None, picked: tuple[str, ...]
) -> None:
    """Refuse names outside the list, unless the user `picked` the classes, and classes that nobody has."""
    for holder, names in held.items():
        if not picked and (unknown := sorted(set(names) - agreement.spellings.keys())):
            hint = suggest(unknown[0], agreement.classes)
            if holder == target:
                raise UserError(
                    f"The target '{target}' has a class folder '{unknown[0]}' that no source has. {hint} "
                    "Unlabelled images go directly into the target's folder."
                )
            raise UserError(f"The run in --init-from has no class '{unknown[0]}', which '{holder}' has. {hint}")
    if len(agreement.classes) < 2:
        raise UserError(f"A classifier needs at least two classes, but there is only '{''.join(agreement.classes)}'.")
