import keras
import numpy as np


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def seeded(model, seed=0):
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(0.2 * noise((seed, index), *weight.shape))
    return model


def perceptron(seed=0):
    layers = [keras.layers.Dense(30, "tanh", name="hidden"), keras.layers.Dense(10, name="out")]
    return seeded(keras.Sequential([keras.Input((20,)), *layers]), seed)


def batches(rank, steps, first=0):
    inputs = np.concatenate([noise((step, rank), 8, 20) for step in range(first, steps)])
    return inputs, inputs[:, :10]


def fit(model, optimizer, rank, steps, callbacks=(), epochs=1, **compile_options):
    model.compile(optimizer, "mse", **compile_options)
    return fit_on(model, batches(rank, steps), callbacks, epochs)


def fit_on(model, data, callbacks=(), epochs=1, batch_size=8):
    model.fit(*data, batch_size, epochs, verbose=0, callbacks=list(callbacks), shuffle=False)
    return model.get_weights()


def assert_close(actual, expected, tolerance=1e-6):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)
