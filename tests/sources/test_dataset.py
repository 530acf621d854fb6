"""DatasetSource: each row once an epoch, however the dataset shuffles and the run is resumed."""

import itertools
import json

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from trainer.sources import dataset_graph

Dataset = tf.data.Dataset
ROWS = 256


def numbered(dataset):
    return dataset.map(lambda row: {"row": row})


def generated(order):
    spec = tf.TensorSpec([], tf.int64)
    return numbered(Dataset.from_generator(lambda: iter(order()), output_signature=spec))


@gin.configurable
def unseeded():
    return numbered(Dataset.range(ROWS).shuffle(ROWS)).map(lambda rows: (rows, 0.0)).batch(50)


def nested():
    def eight(start):
        return Dataset.range(start, start + 8).shuffle(8)

    starts = Dataset.range(0, ROWS, 8)
    return numbered(starts.interleave(eight, 4, num_parallel_calls=4, deterministic=False))


def sampled():
    halves = [Dataset.range(start, ROWS, 2) for start in (0, 1)]
    return numbered(Dataset.sample_from_datasets(halves, rerandomize_each_iteration=True))


SHUFFLES = {
    "seeded": lambda: numbered(Dataset.range(ROWS).shuffle(ROWS, seed=1)),
    "unseeded": unseeded,
    "cached": lambda: numbered(Dataset.range(ROWS).shuffle(99).cache().shuffle(99)),
    "nested": nested,
    "sampled": sampled,
    "generated": lambda: generated(lambda: range(ROWS)).shuffle(ROWS),
}


def in_run(function, seed=0, **settings):
    source = trainer.DatasetSource(function, **settings)
    return source.in_run(seed, source.digest(seed))


def read(source, start, stop, name="row"):
    return source.read(np.arange(start, stop))[0][name].tolist()


def train(folder, function, **settings):
    jobs.train(folder, model=jobs.Tally(), train_data=trainer.DatasetSource(function), **settings)
    return jobs.times_seen(folder)


@pytest.mark.parametrize("function", SHUFFLES.values(), ids=SHUFFLES)
def test_each_epoch_has_an_order_of_its_own_which_any_reader_finds(function):
    whole = read(in_run(function), 0, 3 * ROWS)
    epochs = np.reshape(whole, (3, ROWS))
    assert (np.sort(epochs) == np.arange(ROWS)).all() and len(np.unique(epochs, axis=0)) == 3
    assert read(in_run(function), ROWS + 70, 3 * ROWS) == whole[ROWS + 70 :]


def test_the_runs_seed_fixes_an_unseeded_order_and_a_fixed_split_stays_fixed():
    assert read(in_run(unseeded, 1), 0, ROWS) != read(in_run(unseeded, 2), 0, ROWS)
    for seed in (None, 4):
        rows = numbered(Dataset.range(ROWS).shuffle(ROWS, seed, reshuffle_each_iteration=False))
        trained = read(in_run(lambda rows=rows: rows.skip(56), seed=7), 0, 400)
        held_out = read(trainer.DatasetSource(lambda rows=rows: rows.take(56)), 0, 56)
        assert sorted({*trained}) == sorted({*range(ROWS)} - {*held_out})


@pytest.mark.parametrize(("most_bytes", "seed"), [(10**9, None), (0, 1)])
def test_a_dataset_of_large_arrays_repeats(monkeypatch, most_bytes, seed):
    """One that is too large to write out needs a seed."""
    monkeypatch.setattr(dataset_graph, "_MOST_BYTES", most_bytes)
    rows = np.arange(ROWS)
    arrays = {"row": rows, "x": np.tile(rows[:, None], 99), "text": [f"{n:400}" for n in rows]}

    def function():
        return Dataset.from_tensor_slices(arrays).shuffle(ROWS, seed)

    whole = read(in_run(function), 0, 2 * ROWS)
    found, _ = in_run(function).read(np.arange(300, 2 * ROWS))
    assert found["x"][:, -1].tolist() == list(map(int, found["text"])) == whole[300:]
    assert whole[:ROWS] != whole[ROWS:]


def test_augmentation_is_new_in_each_epoch_and_repeats():
    def augmented():
        dropout = keras.layers.GaussianNoise(1.0, seed=1)

        def augment(row):
            noise = dropout(tf.zeros(1), training=True)[0]
            return {"row": row, "noise": tf.random.uniform([]), "layer": noise}

        return Dataset.range(ROWS).map(augment, num_parallel_calls=4)

    whole, resumed = in_run(augmented), in_run(augmented)
    assert len(set(read(whole, 0, 2 * ROWS, "noise"))) == 2 * ROWS
    for name in ("noise", "layer"):
        assert read(resumed, 300, 400, name) == read(whole, 300, 400, name)


@pytest.mark.slow
def test_a_run_that_is_resumed_in_each_epoch_trains_each_row_once_in_each(tmp_path):
    train(tmp_path, unseeded, max_steps=7)
    train(tmp_path, unseeded, max_steps=23)
    assert set(train(tmp_path, unseeded, epochs=2)) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_workers_share_an_unseeded_shuffle(shell, mode):
    flags = jobs.flags(mode=mode, model="@Tally()", train_data="@DatasetSource()")
    flags += ["--gin_bindings=import tests.sources.test_dataset"]
    flags += ["--gin.DatasetSource.function=@unseeded"]
    shell.run("launch", "--workers=2", "--ps=1", *flags, "--gin.Trainer.epochs=3")
    assert set(jobs.times_seen(shell.train_dir)) == {3}


def test_a_stream_that_has_changed_is_refused_on_resume_and_nothing_is_lost(tmp_path):
    before = train(tmp_path, lambda: generated(lambda: range(ROWS)), max_steps=7)
    with pytest.raises(trainer.DataError, match="does not repeat itself"):
        train(tmp_path, lambda: generated(lambda: reversed(range(ROWS))), epochs=1)
    assert (jobs.times_seen(tmp_path) == before).all()


def test_a_stream_that_differs_in_each_pass_can_only_be_read_from_an_epochs_start():
    def function():
        passes = itertools.count()
        return generated(lambda: np.random.default_rng(next(passes)).permutation(ROWS))

    assert sorted(read(in_run(function), ROWS, 3 * ROWS)) == sorted([*range(ROWS)] * 2)
    with pytest.raises(trainer.DataError, match="does not repeat itself"):
        read(in_run(function), 9, 20)
    assert len(read(in_run(function, verify=False), 9, 20)) == 11


@pytest.mark.parametrize("rows", [None, ROWS])
def test_a_run_with_no_digest_has_the_order_of_one_datasets_iterators(rows):
    """That is how such a run was read. Counting the rows took a pass of its own."""

    def function():
        return numbered(Dataset.range(ROWS).filter(lambda _: True).shuffle(ROWS, seed=1))

    dataset = function()
    passes = [[int(each["row"]) for each in dataset] for _ in range(3)][rows is None :]
    source = trainer.DatasetSource(function, rows=rows).in_run(0, None)
    assert read(source, 9, 2 * ROWS) == [*passes[0], *passes[1]][9:]


@pytest.mark.slow
def test_a_stored_part_needs_no_digest(tmp_path):
    function = SHUFFLES["seeded"]
    train(tmp_path, function, max_steps=7)
    (part,) = json.loads((path := tmp_path / "state/parts/0.json").read_text())
    del part["stream_digest"]
    path.write_text(json.dumps([part]))
    assert set(train(tmp_path, function, epochs=2)) == {2}


PAIRS = (np.zeros((ROWS, 4), "f"), np.zeros(ROWS, "f"))


@pytest.mark.parametrize(
    "function",
    [
        lambda: Dataset.from_tensor_slices(PAIRS[1]).repeat().batch(64),
        lambda: Dataset.from_tensor_slices(PAIRS).batch(64, drop_remainder=True),
        lambda: Dataset.from_tensor_slices(PAIRS[0]).repeat().batch(64, drop_remainder=True),
        lambda: Dataset.from_tensors(PAIRS),
    ],
)
def test_elements_that_may_be_batches_or_rows_are_not_guessed_at(function):
    with pytest.raises(trainer.ConfigError, match=r"Set DatasetSource\.batched"):
        len(trainer.DatasetSource(function, rows=ROWS))
    features, _ = trainer.DatasetSource(function, rows=ROWS, batched=True).read(np.arange(3))
    assert features["inputs"].shape in ((3, 4), (3,))


def test_batches_of_an_endless_dataset_are_rows():
    source = trainer.DatasetSource(lambda: unseeded().unbatch().repeat().batch(64), rows=ROWS)
    assert sorted(read(source, 0, ROWS)) == list(range(ROWS))


def test_an_epoch_that_would_lose_rows_or_never_end_is_refused():
    with pytest.raises(trainer.DataError, match="more than the 200 rows"):
        read(trainer.DatasetSource(unseeded, rows=200), 0, 200)
    with pytest.raises(trainer.ConfigError, match="never ends"):
        len(trainer.DatasetSource(lambda: unseeded().repeat().filter(lambda *_: True)))
    assert len(read(trainer.DatasetSource(lambda: unseeded().repeat(), rows=200), 0, 500)) == 500
