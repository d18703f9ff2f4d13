"""Trains a bag-of-words text matcher with a pairwise hinge loss on parameter servers.

horovodrun -np 4 python examples/keras_text_matching.py               2 workers and 2 servers
horovodrun -np 2 python examples/keras_text_matching.py --sync none   the same 2 workers, in step
"""

import generated_data
import keras
import numpy as np
from generated_data import TEXT_LENGTH, WORDS
from keras import ops

import hvd_dgc.keras as hvd

BATCH_SIZE, MARGIN = 128, 0.5


def make_model() -> keras.Model:
    """Gives how much closer the query is to the second text of a triple than to the third."""
    triples = keras.Input((3, TEXT_LENGTH), dtype="int64")
    bags = ops.sum(keras.layers.Embedding(WORDS, 32)(triples), axis=2)
    vectors = keras.layers.UnitNormalization()(keras.layers.Dense(32)(bags))
    return keras.Model(triples, ops.sum(vectors[:, 0] * (vectors[:, 1] - vectors[:, 2]), axis=1))


def main() -> None:
    args = generated_data.arguments(__doc__, steps=3000)
    hvd.init()
    keras.utils.set_random_seed(args.seed)
    model = make_model()
    rate = keras.optimizers.schedules.PolynomialDecay(1.0, args.steps, end_learning_rate=0.0)
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(rate), sync=generated_data.SYNCS[args.sync]
    )
    model.compile(optimizer, loss=lambda margin, lead: ops.relu(margin - lead))

    if optimizer.is_server:
        optimizer.serve()
    else:
        train = generated_data.text_triples(
            args.steps * BATCH_SIZE, args.seed, optimizer.worker_rank
        )
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0)]
        model.fit(train, np.full(len(train), MARGIN), BATCH_SIZE, callbacks=callbacks, verbose=0)
        optimizer.finish()
    if hvd.rank() == 0:
        test = generated_data.text_triples(50_000, 2**31)
        accuracy, best = np.mean(model(test) > 0), generated_data.best_pair_accuracy(test)
        print(f"Pair accuracy {accuracy:.4f}; the best possible is {best:.4f}.")


if __name__ == "__main__":
    main()
