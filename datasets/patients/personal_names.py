"""Telling names of domains and classes that may leave a site from those that could be a person's."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from fedshift.common.config.catalogue import CATALOGUE
from fedshift.common.errors import UserError
from fedshift.common.names import spelling_key
from fedshift.common.text import shown
from fedshift.datasets.folders.ambiguity import is_identifier

# Usual in the field, although the dictionary lacks them or also has them as surnames.
_WORDS_OF_THE_FIELD = """
    no non of in to low high left right early late light dark mild good bad big small
    normal abnormal mass cell blast band tumour oedema haemorrhage neutrophil erythroblast promyelocyte myelocyte
    metamyelocyte dermatofibroma keratosis seborrheic actinic melanocytic adenocarcinoma meningioma glioma covid
    cardiomegaly pneumothorax atelectasis mucosa stroma pos neg mel nv bcc akiec bkl df vasc scc ak idc dcis ct mr
    mri us xray oct dicom north south east west central ward lab centre hospital clinic site house person
"""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_LONG_NUMBER = re.compile(r"\d{4}|\d+\D\d+\D\d+")  # a record's number, or a date


def refuse_personal_names(site: str, labels: Mapping[str, Collection[str]], confirmed: Collection[str]) -> None:
    """`labels` has the classes of each domain. A name passes if it is made of plain words, or was `confirmed`."""
    doubtful = {name for name in labels if not _is_plain(name) or _is_only_a_number(name)}
    doubtful |= {name for classes in labels.values() for name in classes if not _is_plain(name)}
    settled = set(map(spelling_key, (site, *confirmed)))
    if names := sorted(name for name in doubtful if spelling_key(name) not in settled):
        listed = ", ".join(f'"{shown(name)}"' for name in (*confirmed, *names))
        raise UserError(
            f"The names of domains and classes go to the server, and '{shown(names[0])}' could be a person's. "
            "If a level of folders is one of patients, say so, as in --set layout=group/class. "
            f"If none of these is a person's, confirm them in site.toml:\nnames = [{listed}]"
        )


def _is_plain(name: str) -> bool:
    if is_identifier(name) or _LONG_NUMBER.search(name):
        return False
    words = [word.lower() for word in _WORD.findall(name)]
    are_initials = len(words) > 1 and all(len(word) == 1 for word in words)
    return not are_initials and all(map(_is_a_plain_word, words))


def _is_only_a_number(domain: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d_]?[\W_]*\d+", domain))


def _is_a_plain_word(word: str) -> bool:
    """The dictionary has people's names too, with a capital."""
    if (len(word) == 1 and word.isascii()) or word in _known_words():
        return True
    return _dictionary().lookup(word) and not _dictionary().dic.homonyms(word.title())


@cache
def _known_words() -> set[str]:
    domains = [domain for entry in CATALOGUE.values() for domain in entry.domains]
    return {*_WORDS_OF_THE_FIELD.split(), *(word for domain in domains for word in _WORD.findall(domain))}


@cache
def _dictionary() -> Any:
    from spylls.hunspell import Dictionary

    return Dictionary.from_files("en_US")
