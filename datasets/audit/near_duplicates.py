"""Finding held-out images that are nearly the same as a training image, such as a recompressed or a next frame."""

import numpy as np

_LEAST_CORRELATION = 0.95
_CHUNK = 1024


def near_duplicates(images: np.ndarray, held_out: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of a held-out row and the training row that is most like it. `images` are 64 px wide."""
    held = np.flatnonzero(held_out)
    train = np.flatnonzero(~held_out)
    if not (len(held) and len(train)):
        return []
    known = np.concatenate([_signatures(images[rows]) for rows in _chunks(train)])
    pairs = []
    for rows in _chunks(held):
        correlations = _signatures(images[rows]) @ known.T
        is_close = correlations.max(1) >= _LEAST_CORRELATION
        pairs += list(zip(rows[is_close].tolist(), train[correlations.argmax(1)[is_close]].tolist(), strict=True))
    return pairs


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]


def _signatures(images: np.ndarray) -> np.ndarray:
    """Grey, at half the size. Rows and columns are centred, since scans share their frame and their fall in depth."""
    half = images.shape[1] // 2
    grey = images.reshape(len(images), half, 2, half, 2, 3).mean((2, 4, 5), dtype=np.float32)
    grey -= grey.mean(1, keepdims=True)
    grey -= grey.mean(2, keepdims=True)
    flat = grey.reshape(len(images), -1)
    return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-6)
