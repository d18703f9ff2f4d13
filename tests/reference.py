"""The formulas of docs/algorithms.md in plain NumPy, sharing no code with the package."""

import math
from fractions import Fraction

import numpy as np


def count_to_send(size, sparsity):
    return max(1, math.ceil(size * (1 - Fraction(str(sparsity)))))


def top_k(values, k):
    """The indices of the largest magnitudes, rising. NaN is largest; ties go to the lower index."""
    order = np.lexsort((-np.nan_to_num(np.abs(values), posinf=np.inf), ~np.isnan(values)))
    return np.sort(order[:k])


class SgdReference:
    """One tensor on all ranks, in float64."""

    def __init__(self, weights, ranks, *, momentum=0.0, weight_decay=0.0, nesterov=False):
        self.w = np.array(weights, np.float64).ravel()
        self.u = np.zeros((ranks, self.w.size))
        self.v = np.zeros((ranks, self.w.size))
        self.m, self.decay, self.nesterov = momentum, weight_decay, nesterov

    def step(self, gradients, lr, sparsity):
        g = np.array(gradients, np.float64).reshape(self.u.shape)
        h = (g if sparsity else g.mean(axis=0)) + self.decay * self.w
        self.u = self.m * self.u + h
        heading = h + self.m * self.u if self.nesterov else self.u
        self.w -= lr * (self.send(heading, sparsity) if sparsity else heading[0])

    def send(self, heading, sparsity):
        self.v += heading
        sent = np.zeros_like(self.v)
        for rank, v in enumerate(self.v):
            chosen = top_k(v, count_to_send(v.size, sparsity))
            sent[rank, chosen] = v[chosen]
            v[chosen] = self.u[rank, chosen] = 0
        return sent.mean(axis=0)
