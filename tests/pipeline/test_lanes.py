"""Seeded properties of the order in which large data is read."""

import collections
import dataclasses

import numpy as np
import pytest

from tests.support.marks import slow
from trainer.pipeline.lanes import LaneOrder, Lanes
from trainer.sources.cache.index import Index


def index_of(sizes, is_spread=False):
    listed = " ".join(f"{unit} 0 0 {int(rows)}" for unit, rows in enumerate(sizes))
    return Index(
        listed=listed,
        row_bytes=4000,
        shard_rows=1,
        longest={},
        notes={},
        is_sampled=False,
        is_spread=is_spread,
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_each_row_once_and_workers_have_each_position_once(seed):
    random = np.random.default_rng(seed)
    index = index_of([1, *random.integers(0, 90, random.integers(8, 60))], seed % 2)
    width, groups, turn, workers = random.integers(1, [20, 5, 30, 9]).tolist()
    order, rows = LaneOrder(index, Lanes(width, groups, turn), seed), int(index.edges[-1])
    epochs = order.rows_of(np.arange(3 * rows)).reshape(3, rows)
    assert (np.sort(epochs) == np.arange(rows)).all() and (epochs[0] != epochs[1]).any()
    start = int(random.integers(rows, 2 * rows))
    span = start, min(start + int(random.integers(1, 70)), 2 * rows)
    befores, shares = zip(
        *(order.share(span, rank, workers) for rank in range(workers)), strict=True
    )
    positions = np.concatenate(shares)
    assert sorted(positions) == list(range(*span))
    assert list(befores) == np.cumsum([0, *map(len, shares)])[:-1].tolist()
    assert (order.rows_of(positions) == epochs.ravel()[positions]).all()


@pytest.mark.parametrize(("workers", "readers"), [slow((4, 1)), slow((5, 1)), (4, 4)])
def test_a_worker_needs_its_share_of_the_shards_and_is_told_of_each_in_time(workers, readers):
    index, batch = index_of([100] * 400), 100
    order = LaneOrder(index, Lanes.choose(index, readers, 1, batch), 0)
    needed, told = collections.defaultdict(set), collections.defaultdict(set)
    for start in range(0, 80_000, batch):
        for rank in range(workers) if readers == 1 else [order.group_of(start)]:
            place = (rank, workers) if readers == 1 else (0, 1)
            _, positions = order.share((start, start + batch), *place)
            shards = set(order.rows_of(positions) // 100)
            assert start < 10 * batch or shards <= needed[rank] | told[rank]
            needed[rank] |= shards
            told[rank].update(order.shards_after(positions, 80_000))
    assert all(len(needed[rank] | told[rank]) < 400 * 1.3 / workers for rank in range(workers))


@pytest.mark.parametrize("readers", [1, 4])
@pytest.mark.parametrize("shards", [16, 40, 79, 130, 500])
def test_sorted_classes_keep_their_shares_all_through_an_epoch(shards, readers):
    index = index_of(np.linspace(0.8, 1.2, shards) * 64_000 // shards)
    lanes = Lanes.choose(index, readers, 1, 64)
    index = dataclasses.replace(index, is_spread=not lanes.are_long_in(index))
    firsts = np.cumsum([0, *(piece.rows for piece in index.pieces)])
    places = np.concatenate([np.arange(*firsts[n : n + 2]) for (n,) in index.shards])
    classes = places[LaneOrder(index, lanes, 0).rows_of(np.arange(len(places)))] * 10 // len(places)
    for some in np.array_split(classes, 50):
        assert np.abs(np.bincount(some, minlength=10) / len(some) - 0.1).max() < 0.035


@pytest.mark.parametrize(("batch", "workers"), [(32, 2), (32, 4), (100, 4), (96, 3)])
def test_workers_get_even_shares_of_a_small_batch(batch, workers):
    order = LaneOrder(index_of([100] * 400), Lanes(64, 1, 1), 0)
    for start in range(0, 20 * batch, batch):
        _, positions = order.share((start, start + batch), start // batch % workers, workers)
        assert abs(len(positions) - batch / workers) <= 2 * (workers == 3)


def test_the_order_is_that_of_format_2():
    order = LaneOrder(index_of(range(50, 90)), Lanes(4, 2, 3), 7)
    assert order.rows_of(np.array([0, 1, 5, 2779, 2780, 9000])).tolist() == [
        208,
        715,
        1895,
        1527,
        246,
        1472,
    ]
