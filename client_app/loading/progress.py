"""Saying how far the frozen blocks have come with a client's images."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

_EVERY = 10  # seconds


class FeatureProgress:
    """`count_missing` is called only if any image has to be computed."""

    def __init__(self, name: str, count_missing: Callable[[], int]) -> None:
        self._name = name
        self._count_missing = count_missing
        self._done = 0

    def computing(self, images: int) -> None:
        """Before each batch. It writes whole lines, which suit a log as well as a terminal."""
        now = time.monotonic()
        if not self._done:
            self._total = self._count_missing()
            self._began = self._said = now
        elif now - self._said >= _EVERY and self._done < self._total:
            left = timedelta(seconds=round((now - self._began) / self._done * (self._total - self._done)))
            print(f"{self._name}: features of {self._done:,} of {self._total:,} images, {left} left", file=sys.stderr)
            self._said = now
        self._done += images
