from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from hvd_dgc import AsyncSGD, GeoSGD, LocalSGD
from hvd_dgc.errors import MalformedPayloadError
from hvd_dgc.sync.blocks import RowLog
from hvd_dgc.sync.letters import Letter
from hvd_dgc.sync.shards import Shard, shards_of

ARRAYS = arrays(
    st.sampled_from(["float32", "float64", "uint32", "int64"]), array_shapes(min_side=0, max_dims=2)
)
LETTERS = st.builds(
    Letter,
    st.text(),
    st.dictionaries(st.text(), st.integers()),
    st.lists(st.none() | ARRAYS, max_size=4),
)


@given(LETTERS)
def test_a_letter_arrives_as_it_was_sent(letter):
    received = Letter.decode(letter.encode(), sender=3)
    assert (received.box, received.head, received.sender) == (letter.box, letter.head, 3)
    for ours, theirs in zip(letter.arrays, received.arrays, strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


@given(LETTERS, st.data())
def test_a_letter_of_another_length_is_refused(letter, data):
    whole = letter.encode()
    length = data.draw(st.integers(0, len(whole) + 9).filter(lambda n: n != len(whole)))
    with pytest.raises(MalformedPayloadError):
        Letter.decode(np.resize(whole, length), sender=0)


@pytest.mark.parametrize(
    ("rows", "shape"),
    [([0, 5], (2, 2)), ([2, 1], (2, 2)), ([1, 1], (2, 2)), ([1], (1, 3)), (None, (4, 2))],
)
def test_a_patch_that_does_not_fit_its_shard_is_refused(rows, shape):
    shard = Shard(SimpleNamespace(shape=(10, 2), dtype="float32"), range(1, 10, 2))
    with pytest.raises(MalformedPayloadError):
        shard.checked(rows and np.array(rows, np.uint32), np.zeros(shape, np.float32))


@given(st.integers(1, 1000), st.integers(1, 9), st.booleans())
def test_shards_cover_a_block_evenly(size, servers, is_table):
    shards = shards_of(
        SimpleNamespace(shape=(size, 1), is_table=is_table), servers, cut_tensors=True
    )
    assert sorted(row for shard in shards for row in shard.rows) == list(range(size))
    assert np.ptp([len(shard.rows) for shard in shards]) <= 1


def test_a_log_of_rows_stays_small():
    log = RowLog()
    for step in range(3000):
        log.add(np.arange(100) + step % 7)
    assert sum(map(len, log._parts)) < 2**17
    assert (log.take().tolist(), log.take().tolist()) == (list(range(106)), [])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LocalSGD(0), "k_step must be at least 1"),
        (lambda: LocalSGD(2, adaptive=1), "adaptive must be True or False"),
        (lambda: GeoSGD(servers=0), "servers must be at least 1"),
        (lambda: AsyncSGD(send_queue_size=1.5), "send_queue_size must be an integer"),
        (lambda: AsyncSGD(use_thread_barrier=True, send_wait_times=1), "do not apply"),
    ],
)
def test_options_are_checked(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
