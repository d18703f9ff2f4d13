"""Small image data sets, as NumPy arrays."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    images: np.ndarray  # float32, of the shape (count, height, width)
    labels: np.ndarray


def load(folder: Path | None) -> tuple[Split, Split]:
    """Training and test data from a folder of MNIST-format files, or scikit-learn's digits."""
    train, test = (_read(folder, "train"), _read(folder, "t10k")) if folder else _digits()
    mean, deviation = np.float32(train.images.mean()), np.float32(train.images.std())
    train, test = (
        Split((images.astype(np.float32) - mean) / deviation, labels.astype(np.int64))
        for images, labels in (train, test)
    )
    return train, test


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    held_out = np.arange(len(digits.target)) % 5 == 0
    train, test = (
        Split(digits.images[rows], digits.target[rows]) for rows in (~held_out, held_out)
    )
    return train, test


def _read(folder: Path, split: str) -> Split:
    images, labels = (
        _read_idx(folder, f"{split}-images", 3),
        _read_idx(folder, f"{split}-labels", 1),
    )
    if len(images) != len(labels):
        raise SystemExit(f"{folder} has {len(images)} {split} images but {len(labels)} labels.")
    return Split(images, labels)


def _read_idx(folder: Path, name: str, dimensions: int) -> np.ndarray:
    path = min((path for path in folder.glob(f"*{name}*") if path.is_file()), default=None)
    if path is None:
        raise SystemExit(f"{folder} has no file named like {name}-idx{dimensions}-ubyte[.gz].")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError("it has another header")
        shape = np.frombuffer(data, ">u4", count=dimensions, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError) as error:
        raise SystemExit(f"{path} is not a whole MNIST-format file: {error}") from None
