"""Trains a small convolutional network with `model.fit`, without and with DGC.

horovodrun -np 2 python examples/keras_mnist.py [--data /usr/share/datasets/fashion-mnist]
"""

import argparse
from pathlib import Path

import image_data
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import hvd_dgc.keras as hvd
from hvd_dgc import DGC


def make_model(data: image_data.Split) -> keras.Model:
    _, height, width = data.images.shape
    return keras.Sequential(
        [
            keras.Input((height, width)),
            layers.Reshape((height, width, 1)),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(2 if height > 16 else 1),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dense(256, activation="relu"),
            layers.Dense(int(data.labels.max()) + 1),
        ]
    )


def train(compression: object, data: image_data.Split, args: argparse.Namespace) -> keras.Model:
    keras.utils.set_random_seed(args.seed)
    steps = len(data.labels) // args.batch_size
    schedule = keras.optimizers.schedules.CosineDecay(0.05, args.epochs * steps)
    optimizer = keras.optimizers.SGD(schedule, momentum=0.9, weight_decay=1e-3)
    model = make_model(data)
    model.compile(
        hvd.DistributedOptimizer(optimizer, compression=compression),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    if isinstance(compression, DGC):
        callbacks.append(hvd.callbacks.CompressionStatsCallback())
    shard = tf.data.Dataset.from_tensor_slices(tuple(data)).shard(hvd.size(), hvd.rank())
    model.fit(
        shard.shuffle(len(data.labels)).repeat().batch(args.batch_size // hvd.size()),
        epochs=args.epochs,
        steps_per_epoch=steps,
        callbacks=callbacks,
        verbose=2 if hvd.rank() == 0 else 0,
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, 8x8 digits")
    parser.add_argument("--epochs", type=int, help="by default, as many as make about 800 steps")
    parser.add_argument("--batch-size", type=int, default=128, help="over all workers")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    train_data, test_data = image_data.load(args.data)
    args.epochs = args.epochs or max(round(800 * args.batch_size / len(train_data.labels)), 1)
    compressions = {"dense": hvd.Compression.none, "DGC": DGC()}
    models = {
        name: train(compression, train_data, args) for name, compression in compressions.items()
    }
    if hvd.rank() == 0:
        print(f"\n{'':5}  test accuracy")
        for name, model in models.items():
            guesses = model.predict(test_data.images, 256, verbose=0).argmax(1)
            print(f"{name:5}  {np.mean(guesses == test_data.labels):13.2%}")
        stats = models["DGC"].optimizer.stats()
        print(f"At {stats.sparsity:.1%} sparsity, DGC sent {stats.ratio:.0f} times fewer bytes.")


if __name__ == "__main__":
    main()
