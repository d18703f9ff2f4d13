"""`sync` in Keras. Every rank runs every test; there are three."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from horovod.tensorflow import allgather_object, broadcast_object

import hvd_dgc.keras as hvd
from hvd_dgc import DGC, LAMB, AsyncSGD, GeoSGD, LocalSGD

tf.config.threading.set_inter_op_parallelism_threads(1)  # a step that waits must not block the post
hvd.init()
BARRIER = {"max_merge_var_num": 1, "use_thread_barrier": True}


@pytest.fixture
def path(tmp_path):
    return broadcast_object(tmp_path, name="path")


def make_model(optimizer, seed=0, norm=False, **compile_options):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Embedding(60, 8), keras.layers.Flatten(), keras.layers.Dense(16, "tanh")]
    layers += [keras.layers.BatchNormalization()] * norm
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, rank, steps, callbacks=()):
    ids = np.concatenate(
        [np.random.default_rng((rank, s)).choice(60, (4, 3), replace=False) for s in steps]
    )
    model.fit(ids, np.sin(ids[:, :1]), 4, shuffle=False, verbose=0, callbacks=list(callbacks))


def in_role(optimizer, work):
    optimizer.serve() if optimizer.is_server else work()
    optimizer.finish()


def assert_close(ours, theirs, atol=2e-6):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol)


def assert_all_ranks_agree(model):
    for weights in allgather_object(model.get_weights()):
        assert_close(weights, model.get_weights(), atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True, "steps_per_execution": 2}, {"run_eagerly": True}]
)
def test_local_sgd_equals_local_training_with_averages(options):
    def rmsprop():
        return keras.optimizers.RMSprop(0.01, weight_decay=0.1, epsilon=1e-3)

    model = make_model(
        hvd.DistributedOptimizer(rmsprop(), sync=LocalSGD(3, begin_step=0)), **options
    )
    fit(model, hvd.rank(), range(6))
    twin = make_model(rmsprop())
    for steps in (range(3), range(3, 6)):
        fit(twin, hvd.rank(), steps)
        twin.set_weights(
            [np.mean(x, axis=0) for x in zip(*allgather_object(twin.get_weights()), strict=True)]
        )
    assert_close(model.get_weights(), twin.get_weights())
    assert model.optimizer.stats().exchanges == 2


@pytest.mark.parametrize(
    ("sync", "compression"),
    [
        (LocalSGD(2), DGC(0.9, min_size=1)),
        (GeoSGD(2), DGC(0.9, min_size=1)),
        (AsyncSGD(), hvd.Compression.none),
    ],
)
def test_custom_loop_ends_with_the_mean_of_all_progress(sync, compression):
    table, dense = keras.Variable(np.zeros((30, 2))), keras.Variable(np.zeros(50))
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(0.5), compression=compression, sync=sync
    )
    optimizer.build([table, dense])

    @tf.function
    def step(row, gradient):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table.value, [row, row])) + tf.reduce_sum(
                dense * gradient
            )
        optimizer.apply(tape.gradient(loss, [table, dense]), [table, dense.value])

    def inputs(rank):
        return [
            (rank + s, np.random.default_rng((rank, s)).standard_normal(50))
            for s in range(9 - 4 * rank)
        ]

    in_role(optimizer, lambda: [step(*map(tf.constant, pair)) for pair in inputs(hvd.rank())])
    rows, gradients = zip(*(x for r in range(optimizer.worker_num) for x in inputs(r)), strict=True)
    scale = -0.5 / optimizer.worker_num
    expected = (
        2 * scale * np.bincount(rows, minlength=30)[:, None].repeat(2, 1),
        scale * sum(gradients),
    )
    assert_close((table, dense), expected, atol=1e-12)


@pytest.mark.parametrize("sync", [GeoSGD(2, servers=2), AsyncSGD(2, **BARRIER)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.SGD(
            keras.optimizers.schedules.CosineDecay(0.1, 8), weight_decay=0.1
        ),
        lambda: keras.optimizers.Adagrad(0.05, global_clipnorm=0.5),
        lambda: keras.optimizers.Adam(0.01, epsilon=1e-3),
    ],
)
def test_one_worker_equals_plain_training(sync, make):
    model, twin = make_model(hvd.DistributedOptimizer(make(), sync=sync)), make_model(make())
    in_role(model.optimizer, lambda: fit(model, 0, range(6)))
    fit(twin, 0, range(6))
    assert_close(model.get_weights(), twin.get_weights())


@pytest.mark.parametrize("sync", [LocalSGD(2, adaptive=True), GeoSGD(2), AsyncSGD()])
def test_fit_with_the_usual_callback_batch_norm_and_a_loss_scaler(sync):
    inner = hvd.DistributedOptimizer(LAMB(keras.optimizers.Adam(0.01)), sync=sync)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=2.0**127)  # overflows
    model = make_model(optimizer, seed=hvd.rank(), norm=True)
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    in_role(optimizer, lambda: fit(model, hvd.rank(), range(12 + hvd.rank()), callbacks))
    assert_all_ranks_agree(model)
    assert np.isfinite(model.get_weights()[1]).all()
    assert np.abs(model.layers[3].moving_mean).max() > 0
    if not optimizer.is_server:
        assert optimizer.stats().step == 12 + hvd.rank() > int(inner.iterations)


@pytest.mark.parametrize(
    ("sync", "compression"),
    [
        (LocalSGD(3), DGC(0.9, min_size=100)),
        (GeoSGD(100), hvd.Compression.none),
        (AsyncSGD(**BARRIER), hvd.Compression.none),
    ],
)
def test_a_checkpoint_from_the_middle_of_training_resumes(sync, compression, path):
    def make(seed):
        adam = keras.optimizers.Adam(0.01)
        return make_model(hvd.DistributedOptimizer(adam, compression=compression, sync=sync), seed)

    def with_a_pause():
        fit(first, hvd.rank(), range(5))
        hvd.save_checkpoint(path / "checkpoint", first, first.optimizer)
        fit(first, hvd.rank(), range(5, 9))

    first = make(seed=0)
    in_role(first.optimizer, with_a_pause)
    second = make(seed=1)
    hvd.load_checkpoint(path / "checkpoint", second, second.optimizer)
    in_role(second.optimizer, lambda: fit(second, hvd.rank(), range(5, 9)))
    assert_close(second.get_weights(), first.get_weights())


def test_a_saved_model_keeps_its_sync(path):
    sgd = keras.optimizers.SGD(0.1, momentum=0.9)
    model = make_model(
        hvd.DistributedOptimizer(sgd, compression=DGC(0.9, min_size=100), sync=LocalSGD(3))
    )
    fit(model, hvd.rank(), range(5))
    model.save(file := path / f"{hvd.rank()}.keras")
    loaded = hvd.load_model(file)
    for each in (model, loaded):
        fit(each, hvd.rank(), range(5, 9))
    assert_close(loaded.get_weights(), model.get_weights(), atol=0)


def test_metrics_cannot_be_averaged_with_servers():
    def work():
        with pytest.raises(ValueError, match="would wait for the servers"):
            fit(model, 0, range(1), [hvd.callbacks.MetricAverageCallback()])

    model = make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(), sync=GeoSGD()))
    in_role(model.optimizer, work)
