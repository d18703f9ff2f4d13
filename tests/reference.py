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


def trust_ratio(weights, direction, coefficient=1.0, decay=0.0, epsilon=0.0):
    w, d = np.linalg.norm(weights), np.linalg.norm(direction)
    return coefficient * w / (d + decay * w + epsilon) if w and d else 1.0


def lars(w, gradients, lrs, *, momentum, decay, adapts=True, nesterov=False, **options):
    w, u = np.array(w, np.float64), 0
    for g, lr in zip(gradients, lrs, strict=True):
        g = options.get("rescale_grad", 1) * np.array(g, np.float64)
        q = trust_ratio(w, g, options.get("lars_coeff", 0.001), decay, options.get("epsilon", 0))
        if options.get("clip") and np.any(w) and np.any(g):
            q = min(q / lr, 1)
        step = lr * (q if adapts else 1) * (g + decay * w)
        u = momentum * u + step
        w -= step + momentum * u if nesterov else u
    return w


def lamb(w, gradients, lrs, *, decay, epsilon, adapts=True, betas=(0.9, 0.999)):
    w, m, s = np.array(w, np.float64), 0, 0
    for t, (g, lr) in enumerate(zip(np.array(gradients, np.float64), lrs, strict=True), start=1):
        m, s = betas[0] * m + (1 - betas[0]) * g, betas[1] * s + (1 - betas[1]) * g**2
        r = m / (1 - betas[0] ** t) / (np.sqrt(s / (1 - betas[1] ** t)) + epsilon) + decay * w
        w -= lr * (trust_ratio(w, r) if adapts else 1) * r
    return w


class AdamReference(SgdReference):
    """One tensor under AdamW. A sparse step takes the spread that the sketches gave."""

    def __init__(self, weights, ranks, *, betas=(0.9, 0.999), epsilon=1e-8, weight_decay=0.0):
        super().__init__(weights, ranks, weight_decay=weight_decay)
        self.betas, self.epsilon = betas, epsilon
        self.s, self.t, self.was_sparse = np.zeros_like(self.u), 0, False

    def step(self, gradients, lr, sparsity, spread=1.0):
        g = np.array(gradients, np.float64).reshape(self.u.shape)
        if sparsity and not self.was_sparse:
            self.s, self.t, self.was_sparse = 0 * self.s, 0, True
        g, (beta1, beta2), self.t = g if sparsity else g.mean(axis=0), self.betas, self.t + 1
        self.s = beta2 * self.s + (1 - beta2) * g**2
        deviation = np.sqrt(self.s / (1 - beta2**self.t)) + self.epsilon
        if sparsity:
            update = spread * self.send(g / deviation, sparsity)
        else:
            self.u = beta1 * self.u + (1 - beta1) * g
            update = (self.u / (1 - beta1**self.t) / deviation)[0]
        self.w = self.w * (1 - lr * self.decay) - lr * update
