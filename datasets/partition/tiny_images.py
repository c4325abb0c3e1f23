"""Telling tiny images, such as digits, on which a pretrained backbone would only be slow."""

from contextlib import suppress

from fedshift.common.config.config import Config
from fedshift.common.config.reading import Reading
from fedshift.common.training.pixels import SMALL
from fedshift.datasets.images.decode import read_image
from fedshift.datasets.partition.simulated_data import read_simulated
from fedshift.datasets.reading.dataset import Dataset

_SAMPLES = 8  # of each domain


def are_tiny(config: Config) -> bool:
    """Of a simulation. Real sites answer for themselves."""
    settings = config.settings
    return not settings.deployed and has_only_tiny_images(read_simulated(settings), settings)


def has_only_tiny_images(dataset: Dataset, reading: Reading) -> bool:
    """Whether no sampled image has a side above 64 px."""
    for items in dataset.domains.values():
        for item in items[:: max(1, len(items) // _SAMPLES)]:
            with suppress(Exception):  # The run itself says what is wrong with a file.
                if max(read_image(item.path, reading).size) > SMALL:
                    return False
    return True
