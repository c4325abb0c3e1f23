"""Telling tiny images, such as digits, on which a pretrained backbone would only be slow."""

from contextlib import suppress

from fedshift.common.config.settings import Settings
from fedshift.common.training.pixels import SMALL
from fedshift.datasets.images.decode import read_image
from fedshift.datasets.partition.simulated_data import read_simulated

_SAMPLES = 8  # of each domain


def are_tiny(settings: Settings) -> bool:
    """Whether no sampled image of a simulation has a side above 64 px."""
    if not settings.data or settings.deployed:
        return False
    for items in read_simulated(settings).domains.values():
        for item in items[:: max(1, len(items) // _SAMPLES)]:
            with suppress(Exception):  # The run itself says what is wrong with a file.
                if max(read_image(item.path, settings).size) > SMALL:
                    return False
    return True
