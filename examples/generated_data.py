"""Click and text data with skewed ids. The rules that make them also give the best score."""

import argparse
from typing import NamedTuple

import numpy as np

from hvd_dgc import AsyncSGD, GeoSGD, LocalSGD

SYNCS = {
    "geo": GeoSGD(k_step=5, servers=2),
    "async": AsyncSGD(servers=2),
    "local": LocalSGD(k_step=5),
    "none": None,
}
FIELDS, WORDS, TOPICS, TEXT_LENGTH = 8, 20_000, 32, 8


def arguments(description: str | None, steps: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sync", choices=SYNCS, default="geo", help="geo and async take 2 servers")
    parser.add_argument("--steps", type=int, default=steps, help="for each worker")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def skewed(generator: np.random.Generator, limit: int, shape: tuple[int, ...]) -> np.ndarray:
    """Ids below `limit`, with chances that fall as 1 / id."""
    return ((limit + 1) ** generator.random(shape)).astype(np.int64) - 1


class Clicks(NamedTuple):
    ids: np.ndarray  # one for each field, into a table that the fields share
    clicked: np.ndarray
    true_logits: np.ndarray


def clicks(count: int, rows: int, *seed: int) -> Clicks:
    generator = np.random.default_rng(seed)
    ids = skewed(generator, rows // FIELDS, (count, FIELDS)) * FIELDS + np.arange(FIELDS)
    effects = np.sin(ids * 12.9898)  # as good as random, and needs no table
    logits = 0.8 * effects.sum(1) + effects[:, 0] * effects[:, 1] - 1
    clicked = generator.random(count) < 1 / (1 + np.exp(-logits))
    return Clicks(ids, clicked.astype(np.float32), logits)


def text_triples(count: int, *seed: int) -> np.ndarray:
    """A query, a text on its topic and one on another. Half of all words are on no topic."""
    generator = np.random.default_rng(seed)
    topics = generator.integers(TOPICS, size=(count, 1, 1)).repeat(3, axis=1)
    topics[:, 2] += generator.integers(1, TOPICS, size=(count, 1))
    shape = (count, 3, TEXT_LENGTH)
    topics = np.where(generator.random(shape) < 0.5, topics, generator.integers(TOPICS, size=shape))
    return skewed(generator, WORDS // TOPICS, shape) * TOPICS + topics % TOPICS


def best_pair_accuracy(triples: np.ndarray) -> float:
    """That of Bayes's rule, which knows each word's topic."""
    counts = (triples[..., None] % TOPICS == np.arange(TOPICS)).sum(2)
    query, right, wrong = ((1.0 + TOPICS) ** counts).swapaxes(0, 1)

    def likelihood(same: np.ndarray, other: np.ndarray) -> np.ndarray:
        return (query * same * (other.sum(1, keepdims=True) - other)).sum(1)

    return float(np.mean(1 + np.sign(likelihood(right, wrong) - likelihood(wrong, right))) / 2)
