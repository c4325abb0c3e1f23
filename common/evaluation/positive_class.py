"""Which class is the positive one: the finding that a model is there to detect."""

import re

from fedshift.common.config.settings import Settings
from fedshift.common.names import match_domain, number_key

_ABSENT = re.compile(r"normal|healthy|benign|negative|neg|controls?|none|no|false|absent|0")
_PRESENT = re.compile(r"abnormal|malignant|positive|pos|cancer|tumou?r|diseased?|yes|true|present")
_DENIAL = re.compile(r"(no|non|not|without)[ _-]\w.*", re.IGNORECASE)


def positive_class(settings: Settings, classes: tuple[str, ...]) -> int | None:
    """Its number, if the user has named it, or if the two names say which it is."""
    if asked := match_domain(settings.positive_class or "", classes):
        return classes.index(asked)
    if len(classes) != 2:
        return None
    first, second = map(_leaning, classes)
    return None if first == second else int(second > first)


def _leaning(name: str) -> int:
    if _ABSENT.fullmatch(number_key(name)) or _DENIAL.fullmatch(name):
        return -1
    return int(bool(_PRESENT.fullmatch(number_key(name))))
