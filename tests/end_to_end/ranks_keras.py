"""Run on every rank by test_keras.py."""

import csv
import shutil
import tempfile
from pathlib import Path

import horovod.tensorflow
import horovod.tensorflow.keras
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD

import hvd_dgc.keras as hvd
import hvd_dgc.tensorflow
import hvd_dgc.tensorflow.keras.callbacks
from hvd_dgc import DGC, LAMB, LARS
from tests.keras.helpers import assert_close, batches, fit, fit_on, noise, perceptron
from tests.reference import SgdReference

hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()
WARM_UP = {"sparsity": [0.5, 0.9], "rampup_begin_step": 2, "rampup_step": 4, "min_size": 100}
SPARSITIES = [0, 0, 0.5, 0.5, 0.9, 0.9, 0.9]


def compressed(module=hvd, optimizer=None, arguments=None, **options):
    optimizer = optimizer or SGD(0.05, momentum=0.9)
    return module.DistributedOptimizer(
        optimizer, compression=DGC(**WARM_UP | options), **arguments or {}
    )


def assert_replicas_agree(weights):
    for replica in hvd_dgc.tensorflow.allgather_object(weights, name="replicas"):
        assert_close(replica, weights, 0)


@pytest.fixture
def shared_folder():
    folder = hvd_dgc.tensorflow.broadcast_object(tempfile.mkdtemp() if RANK == 0 else "")
    yield Path(folder)
    barrier()
    if RANK == 0:
        shutil.rmtree(folder)


def barrier():
    hvd.allreduce(0.0)


@pytest.fixture(scope="module")
def baseline():
    weights = fit(perceptron(), compressed(), RANK, 8)
    assert_replicas_agree(weights)
    return weights


def test_modules_have_every_name_of_horovods():
    for theirs, ours in (
        (horovod.tensorflow, hvd_dgc.tensorflow),
        (horovod.tensorflow.keras, hvd),
        (horovod.tensorflow.keras, hvd_dgc.tensorflow.keras),
    ):
        assert {name for name in vars(theirs) if not name.startswith("_")} <= set(vars(ours))
    assert (
        hvd_dgc.tensorflow.keras.callbacks.SparsityWarmupCallback
        is hvd.callbacks.SparsityWarmupCallback
    )


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("nesterov", [False, True])
def test_custom_loop_follows_the_formulas(wrap, nesterov):
    shapes = [(70_000,), (50, 4), (7,), (), (120,)]
    variables = [tf.Variable(noise(i, *shape).astype(np.float64)) for i, shape in enumerate(shapes)]
    expected = [SgdReference(v.numpy(), SIZE, momentum=0.5, nesterov=nesterov) for v in variables]
    optimizer = compressed(hvd_dgc.tensorflow, SGD(0.25, 0.5, nesterov), quantize=False)

    @wrap
    def apply(gradients):
        gradients = [*gradients[:-1], None if RANK else gradients[-1]]
        gradients[1] = tf.IndexedSlices(gradients[1], tf.range(50), tf.constant([50, 4]))
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    for step, sparsity in enumerate(SPARSITIES):
        gradients = [
            noise((step, i), SIZE, *shape).astype(np.float64) for i, shape in enumerate(shapes)
        ]
        gradients[-1][1:] = 0
        apply([tf.constant(gradient[RANK]) for gradient in gradients])
        for reference, gradient in zip(expected, gradients, strict=True):
            reference.step(gradient, 0.25, sparsity * (reference.w.size >= 100))
        assert (optimizer.stats().step, optimizer.stats().sparsity) == (step + 1, sparsity)
    assert_close(
        [v.numpy().ravel() for v in variables], [reference.w for reference in expected], 1e-12
    )


@pytest.mark.parametrize(
    "options",
    [
        {"run_eagerly": True},
        {"jit_compile": True},
        {"steps_per_execution": 3},
        {"jit_compile": True, "steps_per_execution": 3},
    ],
)
def test_every_way_to_run_fit(options):
    exact = {"quantize": False}
    expected = fit(perceptron(), compressed(**exact), RANK, 8)
    assert_close(fit(perceptron(), compressed(**exact), RANK, 8, **options), expected)


def test_horovods_own_module_with_dgc(baseline):
    callback = horovod.tensorflow.keras.callbacks.BroadcastGlobalVariablesCallback(0)
    weights = fit(perceptron(seed=RANK), compressed(horovod.tensorflow.keras), RANK, 8, [callback])
    assert_close(weights, baseline, 0)


def test_what_cannot_work_names_what_does():
    with pytest.raises(RuntimeError, match=r"import hvd_dgc\.keras"):
        horovod.tensorflow.keras.DistributedOptimizer(SGD())
    with pytest.raises(
        ValueError, match=r"hvd\.DistributedOptimizer\(optimizer, compression=dgc\)"
    ):
        hvd_dgc.tensorflow.DistributedGradientTape(tf.GradientTape(), compression=DGC())
    with pytest.raises(TypeError, match="RMSprop"):
        compressed(optimizer=keras.optimizers.RMSprop())
    with pytest.raises(TypeError, match="legacy"):
        compressed(hvd_dgc.tensorflow, tf.compat.v1.train.GradientDescentOptimizer(0.1))
    variable, optimizer = tf.Variable([1.0]), compressed()
    with pytest.raises(RuntimeError, match="jit_compile"):
        tf.function(lambda: optimizer.apply([variable + 1], [variable]), jit_compile=True)()


def test_tape_with_the_broadcast_after_the_first_step():
    model, optimizer = perceptron(seed=RANK), compressed(rampup_begin_step=0)

    @tf.function
    def step(inputs, first):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(inputs) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        if first:
            hvd_dgc.tensorflow.broadcast_variables(model.variables, root_rank=0)
            hvd_dgc.tensorflow.broadcast_variables(optimizer.variables, root_rank=0)

    for index in range(4):
        step(noise((index, RANK), 8, 20), index == 0)
    assert_replicas_agree(model.get_weights())

    with hvd_dgc.tensorflow.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = RANK * tf.reduce_sum(model.weights[1].value)
    assert tape.gradient(loss, [model.weights[1].value])[0][0] == (SIZE - 1) / 2


def test_forgotten_broadcast_is_caught():
    with pytest.raises(tf.errors.FailedPreconditionError, match="weights differ"):
        fit(perceptron(seed=RANK), compressed(), RANK, 3)


def on_one_large_batch(optimizer, steps, passes=1):
    parts = [[batches(rank, step + 1, step) for rank in range(SIZE)] for step in range(steps)]
    inputs = np.concatenate([part[0] for step in parts for part in step])
    model = perceptron()
    model.compile(optimizer, "mse")
    return fit_on(model, (inputs, inputs[:, :10]), batch_size=8 * SIZE * passes)


def without_decay_of_biases(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


FEATURES = {
    "schedule": lambda: SGD(keras.optimizers.schedules.CosineDecay(0.1, 6), 0.9, nesterov=True),
    "decay and EMA": lambda: without_decay_of_biases(
        SGD(0.1, 0.9, weight_decay=0.3, use_ema=True, ema_momentum=0.5)
    ),
    "clipnorm": lambda: SGD(0.1, 0.9, clipnorm=0.1),
    "global_clipnorm": lambda: SGD(0.1, 0.9, global_clipnorm=0.2),
    "clipvalue": lambda: SGD(0.1, clipvalue=0.01),
    "LARS": lambda: LARS(SGD(1.0, 0.9, weight_decay=0.01, clipnorm=0.1), 0.02),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_dense_steps_of_dgc_keep_kerass_meaning(feature):
    optimizer = compressed(optimizer=FEATURES[feature](), rampup_begin_step=100)
    assert_close(fit(perceptron(), optimizer, RANK, 6), on_one_large_batch(FEATURES[feature](), 6))


@pytest.mark.parametrize(
    ("make", "arguments", "tolerance"),
    [
        (lambda: keras.optimizers.AdamW(0.01, global_clipnorm=0.2, use_ema=True), {}, 1e-5),
        (lambda: LAMB(keras.optimizers.AdamW(0.01)), {"gradient_predivide_factor": 2.0}, 1e-5),
        (FEATURES["clipnorm"], {"compression": hvd.Compression.fp16}, 1e-3),
    ],
)
def test_dense_optimizer_equals_one_large_batch(make, arguments, tolerance):
    weights = fit(
        perceptron(), hvd.DistributedOptimizer(make(), **arguments), RANK, 6, jit_compile=True
    )
    assert_replicas_agree(weights)
    assert_close(weights, on_one_large_batch(make(), 6), tolerance)


@pytest.mark.parametrize("compression", [hvd.Compression.none, DGC(rampup_begin_step=100)])
@pytest.mark.parametrize(
    ("arguments", "gain"),
    [({"average_aggregated_gradients": True}, 1), ({"op": hvd.Sum}, 2 * SIZE)],
)
def test_backward_passes_per_step(compression, arguments, gain):
    optimizer = hvd.DistributedOptimizer(
        SGD(0.02, 0.9), compression=compression, backward_passes_per_step=2, **arguments
    )
    assert_close(
        fit(perceptron(), optimizer, RANK, 6),
        on_one_large_batch(SGD(0.02 * gain, 0.9), 6, passes=2),
    )


@pytest.mark.parametrize(
    ("option", "norm"), [("clipnorm", 2), ("global_clipnorm", 2), ("clipvalue", 2 * 400**0.5)]
)
def test_sparse_steps_clip_and_decay(option, norm):
    variable = tf.Variable(tf.ones(400))
    optimizer = SGD(1.0, weight_decay=0.25, **{option: 2.0})
    optimizer = compressed(optimizer=optimizer, sparsity=1e-9, rampup_begin_step=0, quantize=False)
    optimizer.apply([tf.fill([400], 100.0)], [variable])
    assert np.linalg.norm(0.75 - variable) == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("compression", [hvd.Compression.none, DGC(**WARM_UP)])
def test_embeddings_frozen_layers_and_a_model_that_is_not_built(compression):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding, self.dropout = keras.layers.Embedding(50, 8), keras.layers.Dropout(0.1)
            self.frozen = keras.layers.Dense(20, trainable=False, kernel_initializer="ones")
            self.out = keras.layers.Dense(1)

        def call(self, tokens, training=False):
            return self.out(
                self.frozen(self.dropout(self.embedding(tokens), training=training)) / 8
            )

    model, tokens = Model(), np.random.default_rng(RANK).integers(50, size=64 - RANK)
    model.compile(
        hvd.DistributedOptimizer(SGD(0.01, 0.9), compression=compression), "mse", jit_compile=True
    )
    assert_replicas_agree(
        fit_on(model, (tokens, tokens / 50), [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    )
    assert int(model.optimizer.iterations) == 8
    assert np.all(model.frozen.kernel.numpy() == 1)


@pytest.mark.parametrize(
    ("policy", "jit_compile"),
    [
        ("mixed_float16", False),
        ("mixed_float16", True),
        ("mixed_bfloat16", False),
        ("bfloat16", False),
    ],
)
def test_mixed_precision_with_an_overflow_on_one_rank(policy, jit_compile):
    keras.config.set_dtype_policy(policy)
    try:
        model = perceptron(seed=RANK)
    finally:
        keras.config.set_dtype_policy("float32")
    optimizer, scales = compressed(), policy == "mixed_float16"
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    inputs, targets = map(np.copy, batches(RANK, 8))
    if scales and RANK == 1:
        targets[[0, 40]] = 1e6
    weights = fit_on(model, (inputs, targets), [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    weights = [weight.astype(np.float32) for weight in weights]
    assert_replicas_agree(weights)
    taken = [step for step in range(8) if not scales or step not in (0, 5)]
    assert optimizer.stats().step == len(taken)
    if scales:
        assert float(model.optimizer.dynamic_scale) == 2**13
    rows = np.arange(64).reshape(8, 8)[taken].ravel()
    expected = perceptron()
    expected.compile(compressed(), "mse")
    distance = lambda a, b: np.linalg.norm(a[0] - b[0])  # noqa: E731
    start, end = expected.get_weights(), fit_on(expected, (inputs[rows], targets[rows]))
    assert distance(weights, end) < 0.3 * distance(start, end)


@pytest.mark.parametrize("compression", [hvd.Compression.none, DGC(rampup_begin_step=100)])
def test_learning_rate_callbacks_correct_the_momentum(compression):
    variable_rates = [0.1 * (1 + (step + 1) / 4 * (SIZE - 1)) / SIZE for step in range(4)] + [
        0.05
    ] * 2
    model = keras.Sequential(
        [keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
    )
    model.compile(hvd.DistributedOptimizer(SGD(0.1, 0.9), compression=compression), lambda _, y: y)
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.1, lambda epoch: 0.5, start_epoch=2),
    ]
    (weight,) = fit_on(model, (np.ones((16, 1)), np.ones((16, 1))), callbacks, epochs=3)
    expected = SgdReference([0], 1, momentum=0.9)
    for lr in variable_rates:
        expected.step([1], lr, 0)
    assert weight.item() == pytest.approx(expected.w.item(), rel=1e-5)


def test_logging_callbacks_and_reduce_lr_on_plateau(tmp_path):
    model = perceptron()
    optimizer = compressed(sparsity=[0.5, 0.75, 0.9], rampup_begin_step=0, rampup_step=1000)
    callbacks = [
        hvd.callbacks.SparsityWarmupCallback(3),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.CompressionStatsCallback(),
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    assert_replicas_agree(fit(model, optimizer, RANK, 4, callbacks, epochs=3))
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert_replicas_agree([float(row["loss"]) for row in rows])
    assert [float(row["sparsity"]) for row in rows] == [0.5, 0.75, 0.9]
    assert float(rows[2]["compression_ratio"]) == pytest.approx(
        4 * 940 / float(rows[2]["bytes_sent"])
    )
    assert float(optimizer.learning_rate) == pytest.approx(0.0125)


@pytest.mark.parametrize("saved_at", [1, 5])
def test_each_rank_resumes_exactly_from_its_own_file(saved_at, baseline, tmp_path):
    model = perceptron()
    fit(model, compressed(), RANK, saved_at)
    model.save(tmp_path / "model.keras")
    assert_close(
        fit_on(hvd.load_model(tmp_path / "model.keras"), batches(RANK, 8, saved_at)), baseline, 0
    )


@pytest.mark.parametrize("everyone_loads", [False, True])
@pytest.mark.parametrize("saved_at", [2, 5])
def test_checkpoint_of_rank_0(everyone_loads, saved_at, baseline, shared_folder):
    path = shared_folder / "model.keras"
    fit(
        perceptron(),
        compressed(),
        RANK,
        saved_at,
        [keras.callbacks.ModelCheckpoint(path)] * (RANK == 0),
    )
    barrier()
    if everyone_loads or RANK == 0:
        model = hvd.load_model(path, compression=DGC(**WARM_UP))
        _, residual = model.optimizer._state.local_slots()[1]
        assert np.any(residual) == (RANK == 0 and saved_at > 2)
    else:
        model = perceptron(seed=1)
        model.compile(compressed(), "mse")
    weights = fit_on(
        model, batches(RANK, 8, saved_at), [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    )
    assert_replicas_agree(weights)
    assert model.optimizer.stats().step == 8
    assert_close(weights, baseline, 0 if saved_at == 2 else 0.05)


def test_rolling_back_on_rank_0_clears_the_later_residuals_of_the_others():
    fit(model := perceptron(), optimizer := compressed(), RANK, 4)
    optimizer.save_own_variables(earlier := {})
    fit_on(model, batches(RANK, 2))
    if RANK == 0:
        optimizer.load_own_variables(earlier)
    hvd_dgc.tensorflow.broadcast_variables(optimizer.variables, 0)
    _, residual = optimizer._state.local_slots()[1]
    assert (optimizer.stats().step, np.any(residual)) == (4, RANK == 0)


@pytest.mark.parametrize("way", ["broadcast", "all load", "tf.train.Checkpoint", "dense steps"])
def test_adam_keeps_its_step_size_after_a_checkpoint_of_rank_0(way, shared_folder):
    def start(**options):
        optimizer = compressed(optimizer=keras.optimizers.Adam(1e-3), **options)
        optimizer.build([weight := tf.Variable(tf.zeros(1000))])
        apply = tf.function(lambda: optimizer.apply([tf.random.normal([1000])], [weight]))

        def distance(steps):
            before = weight.numpy()
            for _ in range(steps):
                apply()
            return np.linalg.norm(weight - before)

        return optimizer, distance

    optimizer, distance = start()
    distance(200)
    optimizer.save_own_variables(store := {})
    store = hvd_dgc.tensorflow.broadcast_object(store)
    if RANK == 0:
        tf.train.Checkpoint(optimizer=optimizer).write(shared_folder / "tf")
    usual = distance(20)
    optimizer, distance = start(rampup_begin_step=1000 if way == "dense steps" else 2)
    if way == "tf.train.Checkpoint":
        tf.train.Checkpoint(optimizer=optimizer).read(shared_folder / "tf")
    elif RANK == 0 or way != "broadcast":
        optimizer.load_own_variables(store)
    if way == "broadcast":
        hvd_dgc.tensorflow.broadcast_variables(optimizer.variables, 0)
    assert 0.5 * usual < distance(20) < 1.5 * usual


def test_saved_model_opens_in_plain_keras_and_the_reverse(tmp_path):
    model = perceptron()
    weights = fit(model, compressed(exclude=lambda name: "out" in name), RANK, 3)
    model.save(tmp_path / "dgc.keras")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        assert_close(keras.saving.load_model(tmp_path / "dgc.keras").get_weights(), weights, 0)
    assert_close(
        fit_on(hvd.load_model(tmp_path / "dgc.keras"), batches(RANK, 2)),
        fit_on(model, batches(RANK, 2)),
        0,
    )

    plain = perceptron()
    fit(plain, SGD(0.05, 0.9), 0, 3)
    plain.save(tmp_path / "plain.keras")
    plain.save_weights(tmp_path / "plain.weights.h5")
    expected = fit_on(plain, batches(0, 1))
    everything = DGC(1e-9, min_size=100, quantize=False)
    from_weights = perceptron()
    from_weights.compile(hvd.DistributedOptimizer(SGD(0.05, 0.9), compression=everything), "mse")
    from_weights.optimizer.build(from_weights.trainable_variables)
    from_weights.load_weights(tmp_path / "plain.weights.h5")
    loaded = [hvd.load_model(tmp_path / "plain.keras", compression=c) for c in (None, everything)]
    for resumed in (from_weights, *loaded):
        assert_close(fit_on(resumed, batches(0, 1)), expected)
        assert int(resumed.optimizer.iterations) == 4


@pytest.mark.parametrize("backed_up_on", ["all ranks", "rank 0"])
def test_backup_and_restore(backed_up_on, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2:
                raise InterruptedError

    def run(*extra):
        backup = [keras.callbacks.BackupAndRestore(tmp_path)] * (
            backed_up_on == "all ranks" or RANK == 0
        )
        callbacks = [*backup, hvd.callbacks.BroadcastGlobalVariablesCallback(0), *extra]
        optimizer = compressed()
        return fit(perceptron(), optimizer, RANK, 2, callbacks, epochs=4), optimizer.stats().step

    expected = fit(perceptron(), compressed(), RANK, 2, epochs=4)
    with pytest.raises(InterruptedError):
        run(Crash())
    weights, steps = run()
    assert steps == 8
    assert_close(weights, expected, 0 if backed_up_on == "all ranks" else 0.05)


def test_loss_scaler_survives_saving(tmp_path):
    model = perceptron()
    scaler = keras.optimizers.LossScaleOptimizer(SGD(0.05, 0.9), 4.0, dynamic_growth_steps=2)
    fit(model, compressed(optimizer=scaler), RANK, 5)
    model.save(tmp_path / "model.keras")
    loaded = hvd.load_model(tmp_path / "model.keras")
    assert float(loaded.optimizer.dynamic_scale) == 16
    assert_close(fit_on(loaded, batches(RANK, 2)), fit_on(model, batches(RANK, 2)), 0)


def test_two_optimizers_in_one_graph_and_a_layer_unfrozen_mid_run():
    models, optimizers = [perceptron(), perceptron(seed=1)], [compressed(), compressed()]
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.build(model.weights)

    @tf.function
    def step(inputs, first_trainable):
        for model, optimizer in zip(models, optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(inputs) ** 2)
            trainable = model.weights[first_trainable:]
            optimizer.apply(tape.gradient(loss, trainable), trainable)

    for index in range(7):
        step(noise((index, RANK), 8, 20), 2 if index < 4 else 0)
        assert np.array_equal(models[0].get_weights()[0], perceptron().get_weights()[0]) == (
            index < 4
        )
    assert_replicas_agree(models[0].get_weights() + models[1].get_weights())


def test_without_a_scaler_nan_reaches_every_replica():
    variable = tf.Variable(tf.ones(400))
    compressed(rampup_begin_step=0).apply(
        [tf.one_hot(7, 400, np.nan if RANK else 1.0, 0.0)], [variable]
    )
    assert np.isnan(variable).nonzero()[0].tolist() == [7]


def test_version_1_still_opens_whole(baseline):
    model = hvd.load_model(Path(__file__).parents[1] / "fixtures" / f"model_v1_rank{RANK}.keras")
    assert_close(fit_on(model, batches(RANK, 8, 5)), baseline, 1e-3)
