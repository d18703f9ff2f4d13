import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW

from hvd_dgc import LAMB, LARS
from tests import reference
from tests.keras.helpers import assert_close, batches, fit, fit_on, noise, perceptron

RATES = [0.5, 0.25, 0.125, 1.0]
OPTIMIZERS = {
    "LARS": lambda **options: LARS(SGD(1.0, 0.9, weight_decay=0.01), 0.02, **options),
    "LAMB": lambda **options: LAMB(AdamW(0.01, weight_decay=0.1), **options),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("method", ["LARS", "LAMB"])
def test_follows_the_formulas(method, dtype):
    shapes = {"kernel": (20, 30), "bias": (30,), "undecayed": (5, 5)}
    variables = [keras.Variable(noise(0, *s), dtype=dtype, name=name) for name, s in shapes.items()]
    starts = [variable.numpy().astype(np.float64) for variable in variables]
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1, 2], RATES)
    options = {"lars_coeff": 0.1, "epsilon": 0.5, "rescale_grad": 2.0}
    inner = (
        SGD(schedule, 0.9, True, weight_decay=0.1)
        if method == "LARS"
        else Adam(schedule, weight_decay=0.1)
    )
    inner.exclude_from_weight_decay(var_names=["undecayed"])
    optimizer = LARS(inner, **options) if method == "LARS" else LAMB(inner)
    history = [
        [tf.cast(noise(t + 1, *shape), dtype) for shape in shapes.values()] for t in range(4)
    ]
    for gradients in history:
        optimizer.apply(gradients, variables)

    for index, name in enumerate(shapes):
        common = {"decay": 0.1 * (name == "kernel"), "adapts": name != "bias"}
        gradients = [step[index].numpy().astype(np.float64) for step in history]
        if method == "LARS":
            expected = reference.lars(
                starts[index], gradients, RATES, momentum=0.9, nesterov=True, **common, **options
            )
        else:
            expected = reference.lamb(starts[index], gradients, RATES, epsilon=1e-7, **common)
        rounding = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
        np.testing.assert_allclose(
            variables[index].numpy().astype(np.float64), expected, rounding, min(rounding, 1e-5)
        )


@pytest.mark.parametrize("method", OPTIMIZERS)
def test_fit_under_xla_then_save_and_load(method, tmp_path):
    def make():
        return OPTIMIZERS[method](exclude=lambda name: "hidden" in name)

    expected = fit(perceptron(), make(), 0, 6)
    assert not np.allclose(expected[0], fit(perceptron(), OPTIMIZERS[method](), 0, 6)[0])
    model = perceptron()
    fit(model, make(), 0, 3, jit_compile=True)
    model.save(tmp_path / "model.keras")
    assert_close(
        fit_on(keras.saving.load_model(tmp_path / "model.keras"), batches(0, 6, 3)), expected, 1e-5
    )


def test_lamb_takes_over_adams_moments():
    everything = {"exclude": lambda name: True}
    model = perceptron()
    fit(model, Adam(0.01, epsilon=1e-12), 0, 3)
    model.compile(LAMB(model.optimizer, **everything), "mse")
    assert_close(
        fit_on(model, batches(0, 6, 3)), fit(perceptron(), Adam(0.01, epsilon=1e-12), 0, 6), 1e-5
    )


def test_wrong_optimizer_is_refused():
    with pytest.raises(TypeError, match=r"LARS wraps keras\.optimizers\.SGD, not Adam"):
        LARS(Adam())
    with pytest.raises(TypeError, match="not SGD"):
        LAMB(SGD())
    with pytest.raises(ValueError, match="amsgrad"):
        LAMB(Adam(amsgrad=True))
