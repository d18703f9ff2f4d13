"""`hvd.distribute` in Keras. Every rank runs every test; there are two."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow import allgather_object

import hvd_dgc.keras as hvd
from hvd_dgc import DGC, LAMB, LARS, DistributedJobInfo, DistributedStrategy, LocalSGD
from tests.methods.test_strategy import PAIRS, SWITCHED_ON, conflict_of

hvd.init()
SPARSE = {"sparsity": 0.9, "min_size": 100}
RECOMPUTE = {"recompute": True, "recompute_checkpoints": ["0"]}


def make_model(seed=0, norm=False, dropout=0.0):
    keras.utils.set_random_seed(seed)
    block = [keras.layers.Dense(30, "tanh")] + [keras.layers.BatchNormalization()] * norm
    block += [keras.layers.Dropout(dropout)] * bool(dropout)
    return keras.Sequential(
        [keras.Input((20,)), keras.Sequential(block, name="0"), keras.layers.Dense(5)]
    )


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def adam():
    return keras.optimizers.Adam(0.01)


def data(*seed, size=32):
    inputs = np.random.default_rng(seed).standard_normal((size, 20)).astype(np.float32)
    return inputs, inputs[:, :5]


def distribute(model, make=sgd, **options):
    model, optimizer = hvd.distribute(model, make(), DistributedStrategy(**options))
    model.compile(optimizer, "mse")
    return model


def fit(model, batch_size=8, **arguments):
    model.fit(*data(hvd.rank()), batch_size, shuffle=False, verbose=0, **arguments)
    return model.get_weights()


def assert_close(ours, theirs, atol=1e-6):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)


def assert_ranks_agree(model):
    assert_close(*allgather_object([x.numpy() for x in model.trainable_variables]), atol=0)


@pytest.mark.parametrize(
    ("options", "make", "wrap", "arguments"),
    [
        (
            {"dgc": True, "dgc_configs": SPARSE, "lars": True},
            sgd,
            LARS,
            {"compression": DGC(**SPARSE)},
        ),
        ({"lamb": True, "localsgd": True, "localsgd_k_step": 2}, adam, LAMB, {"sync": LocalSGD(2)}),
    ],
)
def test_it_builds_the_pieces(options, make, wrap, arguments):
    twin = make_model()
    twin.compile(hvd.DistributedOptimizer(wrap(make()), **arguments), "mse")
    assert_close(fit(distribute(make_model(hvd.rank()), make, **options)), fit(twin), atol=0)


def test_gradient_merge_steps_once_on_the_mean():
    merged = fit(distribute(make_model(), gradient_merge=True, gradient_merge_k_step=2))
    assert_close(merged, fit(distribute(make_model()), batch_size=16))


def test_recompute_runs_the_layer_twice_and_changes_no_result():
    def run(**options):
        model = distribute(make_model(norm=True, dropout=0.5), **options)
        weights = fit(model)
        step = tf.function(model.train_step).get_concrete_function(data(0))
        return weights, sum(op.type == "Tanh" for op in step.graph.get_operations())

    (ours, twice), (theirs, once) = run(**RECOMPUTE), run()
    assert_close(ours, theirs)
    assert (once, twice) == (1, 2)


@pytest.mark.parametrize("options", [{}, RECOMPUTE, {"sequential_execution": True}])
def test_synchronized_batch_norm_equals_one_large_batch(options):
    model, large = (
        distribute(make_model(norm=True), sync_batch_norm=True, **options),
        make_model(norm=True),
    )
    large.compile(sgd(), "mse")
    for step in range(3):
        inputs, target = data(step)
        model.train_on_batch(inputs[hvd.rank() :: 2], target[hvd.rank() :: 2])
        large.train_on_batch(inputs, target)
    assert_close(model.get_weights(), large.get_weights(), atol=1e-5)


def test_all_together(tmp_path):
    model = distribute(
        make_model(norm=True),
        **RECOMPUTE | SWITCHED_ON["gradient_merge"],
        amp=True,
        amp_loss_scaling=2.0**20,  # overflows at first
        lars=True,
        lars_configs={"lars_coeff": 0.1},
        dgc=True,
        dgc_configs=SPARSE,
    )
    before = model.evaluate(*data(0), verbose=0)
    fit(model, epochs=20)
    assert (model.layers[0](data(0)[0]).dtype, model(data(0)[0]).dtype) == (tf.float16, tf.float32)
    assert 1 < float(model.optimizer.dynamic_scale) < 2**20
    assert model.optimizer.stats().sparsity == 0.9
    assert model.evaluate(*data(0), verbose=0) < 0.5 * before
    assert_ranks_agree(model)
    model.save(tmp_path / "model.keras")
    assert_close(
        hvd.load_model(tmp_path / "model.keras").get_weights(), model.get_weights(), atol=0
    )


@pytest.mark.parametrize(
    "options", [{"amp": True, "amp_loss_scaling": 64}, {"enable_auto_fusion": True}]
)
def test_minimize_equals_fit(options):
    model, optimizer = hvd.distribute(make_model(), sgd(), DistributedStrategy(**options))

    def loss(inputs, target):
        return tf.reduce_mean(tf.square(model(inputs) - target))

    for index, batch in enumerate(zip(*(np.split(x, 4) for x in data(hvd.rank())), strict=True)):
        if index % 2 or "amp" not in options:
            optimizer.minimize(loss, *map(tf.constant, batch))
            continue
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimizer.minimize(value, tape=tape)
    assert_close(model.get_weights(), fit(distribute(make_model(), **options)), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "attribute", "value"),
    [
        ({"fuse_bn_act_ops": True}, "jit_compile", True),
        ({"sequential_execution": True}, "run_eagerly", True),
        ({"num_iteration_per_drop_scope": 2}, "steps_per_execution", 2),
    ],
)
def test_compile_options_hold_in_either_order(options, attribute, value):
    compiled = make_model()
    compiled.compile(sgd(), "mse")
    hvd.distribute(compiled, compiled.optimizer, DistributedStrategy(**options))
    assert (
        getattr(compiled, attribute)
        == getattr(distribute(make_model(), **options), attribute)
        == value
    )
    fit(compiled)
    assert_ranks_agree(compiled)


def test_rank_zeros_momentum_carries_over():
    model = make_model()
    model.compile(sgd(), "mse")
    if hvd.rank() == 0:
        fit(model)
    hvd.distribute(model, model.optimizer, DistributedStrategy())
    fit(model)
    assert_ranks_agree(model)


def test_elastic_state_restores():
    model = distribute(make_model(), elastic=True, dgc=True, dgc_configs=SPARSE)
    fit(model)
    model.optimizer.elastic_state.commit()
    expected = fit(model)
    model.optimizer.elastic_state.restore()
    assert_close(fit(model), expected, atol=0)


def test_auto_and_the_job_info(tmp_path):
    model = distribute(make_model(), auto=True, amp=True)
    model.optimizer.job_info.save(tmp_path / "job.json")
    info = DistributedJobInfo.load(tmp_path / "job.json")
    assert len(set(allgather_object(info.auto_report))) == 1
    assert "A dense exchange takes" in info.auto_report
    assert ("mixed_float16" in info.model_before, "mixed_float16" in info.model_after) == (
        False,
        True,
    )


@pytest.mark.parametrize(
    "options", [{"pipeline": True}, {"enable_inplace": False}, {"fuse_all_optimizer_ops": True}]
)
def test_options_without_a_counterpart_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        distribute(make_model(), **options)


# The others only pass arguments on, and are walked in torch.
TRACED = {
    "dgc",
    "localsgd",
    "geo",
    "async",
    "amp",
    "recompute",
    "gradient_merge",
    "sync_batch_norm",
    "fusion",
}


@pytest.mark.parametrize(
    "pair",
    [x for x in PAIRS if TRACED.issuperset(x) and not conflict_of(x, "tensorflow")],
    ids="+".join,
)
def test_allowed_pairs_train(pair):
    options = (
        SWITCHED_ON[pair[0]]
        | SWITCHED_ON[pair[1]]
        | ({"amp_loss_scaling": 8} if "amp" in pair else {})
    )
    model = distribute(make_model(norm=True), **options)
    model.optimizer.serve() if model.optimizer.is_server else fit(model)
    model.optimizer.finish()
    assert_ranks_agree(model)
    assert not np.array_equal(model.get_weights()[0], make_model().get_weights()[0])
