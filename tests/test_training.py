"""A whole job in one process, from Python."""

import contextlib
import json
import shutil
import threading

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from tests.support import jobs
from tests.support.jobs import Rows, Witness
from tests.support.marks import slow
from trainer import storage
from trainer.base.criterion import Criterion
from trainer.checkpoints.catalog import Catalog
from trainer.cluster.topology import Topology
from trainer.evaluation.history import History
from trainer.evaluation.scorer import Scores
from trainer.run.directory import RunDir
from trainer.tracing.specs import Kind, VariableSpec
from trainer.updates.modes import choose


def test_both_loops_give_the_same_weights_and_leave_eager_mode_on(tmp_path):
    for loop in ("monitored", "supervisor"):
        settings = {"model": Witness(dropout=0.3), "optimizer": trainer.Adam(), "epochs": 2}
        result = jobs.train(tmp_path / loop, loop=loop, **settings)
        assert (result.step, result.examples) == (32, 512)
    jobs.assert_same_weights(*(jobs.weights(tmp_path / n) for n in ("monitored", "supervisor")))
    assert tf.executing_eagerly()


def test_ten_rows_in_threes_and_metrics_at_any_batch_size(tmp_path):
    class Sizes(trainer.Hook):
        def __init__(self):
            self.examples = [0]

        def after_step(self, report):
            self.examples.append(report.examples)

    hook = Sizes()
    data = {"train_data": Rows(10), "eval_data": Rows(10)}
    result = jobs.train(tmp_path, batch_size=3, hooks=[hook], **data)
    assert np.diff(hook.examples).tolist() == [3, 3, 3, 1]
    again = trainer.Trainer(None, trainer.TaskSpec("worker"), tmp_path, model=Witness(), **data)
    assert again.evaluate() == pytest.approx({"step": 4, **result.metrics})
    w, rows = jobs.weights(tmp_path), Rows(10)
    values = np.tanh(rows.x @ w["first"] + w["table"][:10]) @ w["second"][:, 0]
    assert result.metrics["mae"] == pytest.approx(np.abs(values - rows.y).mean(), rel=1e-5)


def test_stopping_at_step_7_and_moving_the_run_changes_nothing(tmp_path):
    settings = {"model": Witness(dropout=0.3), "optimizer": trainer.Adam()}
    jobs.train(tmp_path / "whole", max_steps=40, **settings)
    jobs.train(tmp_path / "part", max_steps=7, **settings)
    moved = (tmp_path / "part").rename(tmp_path / "moved")
    assert jobs.train(moved, max_steps=40, **settings).step == 40
    jobs.assert_same_weights(jobs.weights(moved), jobs.weights(tmp_path / "whole"))


def test_none_stands_for_an_empty_list_and_a_finished_run_trains_nothing(tmp_path):
    first = jobs.train(tmp_path, hooks=None, freeze=None, trace_steps=None)
    assert first.step == 16 and jobs.train(tmp_path) == first
    assert set(jobs.times_seen(tmp_path)) == {1}


def test_a_changed_rate_applies_and_a_changed_model_is_refused(tmp_path):
    jobs.train(tmp_path)
    with pytest.raises(trainer.ConfigError, match=r"(?s)first was float32\[4, 8\].*accept_changes"):
        jobs.train(tmp_path, model=Witness(width=9), epochs=2)
    assert (tmp_path / "result.json").exists()
    jobs.train(tmp_path, optimizer=trainer.SGD(1 / 128), epochs=2)
    assert set(jobs.times_seen(tmp_path)) == {1.5}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    jobs.train(folder, train_data=Rows(50), max_steps=20)
    return jobs.weights(folder)


@pytest.mark.parametrize("settings", [{"towers": 3}, slow({"accumulation_steps": 5, "towers": 2})])
def test_towers_and_accumulation_agree_with_one_device(tmp_path, one_device, settings):
    jobs.train(tmp_path, train_data=Rows(50), max_steps=20, **settings)
    jobs.assert_same_weights(jobs.weights(tmp_path), one_device, 1e-5)


@pytest.mark.parametrize("loop", ["monitored", slow("supervisor")])
def test_a_readers_error_comes_with_its_row(tmp_path, loop):
    with pytest.raises(trainer.DataError, match="row 77: ValueError: the sensor was off"):
        jobs.train(tmp_path, train_data=Rows(bad_row=77), loop=loop)
    jobs.train(tmp_path)
    assert set(jobs.times_seen(tmp_path)) == {1}


def test_a_read_that_never_returns_has_a_deadline(tmp_path, monkeypatch):
    class Stuck(Rows):
        def read(self, indices):
            if len(indices) > 16:
                released.wait(120)
            return super().read(indices)

    released = threading.Event()
    monkeypatch.setattr("trainer.pipeline.feeder._LONGEST_READ_SECS", 0.5)
    with pytest.raises(trainer.DataError, match=r"Stuck\.read has not returned"):
        jobs.train(tmp_path, train_data=Stuck())
    released.set()


def test_nan_leaves_the_last_good_checkpoint_the_newest(tmp_path):
    with pytest.raises(trainer.TrainerError, match="loss is nan") as raised:
        jobs.train(tmp_path, model=Witness(nan_from=12), checkpoint_steps=5)
    assert raised.value.exit_code == 1
    assert jobs.weights(tmp_path)["global_step"] == 10


def truncate(path):
    path.write_bytes(path.read_bytes()[:40])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def three_checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    jobs.train(folder, max_steps=15, checkpoint_steps=3, keep_checkpoints=3)
    assert {p.name for p in folder.glob("*.index")} == {
        f"model.ckpt-{s}.index" for s in (9, 12, 15)
    }
    return folder


@pytest.fixture
def run(tmp_path, three_checkpoints, monkeypatch):
    """A copy to damage. Storage here is never stale, so a second look need not be waited for."""
    monkeypatch.setattr(storage, "STALE_SECS", 0.1)
    return shutil.copytree(three_checkpoints, tmp_path / "run")


@pytest.mark.parametrize("damage", [slow(truncate), flip, slow(lambda path: path.unlink())])
@pytest.mark.parametrize("name", ["model.ckpt-15.index", "model.ckpt-15.data-00000*", "checkpoint"])
def test_the_newest_good_checkpoint_is_used(run, messages, damage, name):
    damage(next(run.glob(name)))
    jobs.train(run, max_steps=32)
    assert set(jobs.times_seen(run)) == {2}
    assert f"Resuming step {15 if name == 'checkpoint' else 12} " in messages.text
    assert name == "checkpoint" or "damaged or incomplete" in messages.text


def test_with_no_good_checkpoint_there_is_no_fresh_start(run):
    for path in run.glob("*.data-*"):
        flip(path)
    with pytest.raises(trainer.ConfigError, match="no usable checkpoint"):
        jobs.train(run, max_steps=32)


def test_tensorboard_gets_everything_and_each_step_once(tmp_path):
    class Crash(trainer.Hook):
        def after_step(self, report):
            if report.step == 15:
                raise RuntimeError("crash")

    job = {"model": trainer.MLP(), "train_data": trainer.DigitsSource(), "max_steps": 20}
    job |= {"summary_steps": 1, "checkpoint_steps": 10, "trace_steps": [12]}
    with pytest.raises(RuntimeError, match="crash"):
        jobs.train(tmp_path, hooks=[Crash()], **job)
    assert jobs.train(tmp_path, eval_data=trainer.DigitsSource(split="eval"), **job).step == 20
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag in ("loss", "learning_rate", "examples_per_second", "input/queue_fill"):
        assert [event.step for event in events.Scalars(tag)] == list(range(1, 21))
    tags = events.Tags()
    assert "dense0/kernel" in tags["histograms"] and tags["images"] and tags["graph"]
    assert EventAccumulator(str(tmp_path / "eval")).Reload().Scalars("accuracy")[-1].step == 20
    timeline = json.loads((tmp_path / "timelines" / "step-12-worker-0.json").read_text())
    assert any("MatMul" in event["name"] for event in timeline["traceEvents"])


class Scripted(Witness):
    """Scores whatever the script says for the step."""

    def __init__(self, scores):
        super().__init__()
        self._scores = scores

    def forward(self, features, context):
        score = tf.gather(tf.constant([0.0, *self._scores]), context.step)
        return {**super().forward(features, context), "score": score}

    def metrics(self, outputs, labels):
        return {"score": outputs["score"] + 0 * labels}


def test_the_best_score_and_the_patience_survive_a_restart(tmp_path):
    job = {"model": Scripted([np.nan, 0.85, 0.8, 0.79, np.nan, 0.9, 0.9]), "eval_data": Rows(4)}
    job |= {"eval_steps": 1, "keep_best": "score", "hooks": [trainer.EarlyStopping("score", 3)]}
    jobs.train(tmp_path, max_steps=3, **job)
    assert jobs.train(tmp_path, max_steps=7, **job).step == 5
    assert jobs.weights(tmp_path / "best")["global_step"] == 2


def test_auc_is_exact_with_ties(tmp_path):
    class Ranked(Witness):
        def metrics(self, outputs, labels):
            return {"auc": trainer.Metric.auc(labels > 1, tf.round(labels + 9 * outputs["value"]))}

    result = jobs.train(tmp_path, model=Ranked(), eval_data=Rows(101), max_steps=1)
    w, rows = jobs.weights(tmp_path), Rows(101)
    values = np.tanh(rows.x @ w["first"] + w["table"][np.arange(101) % 30]) @ w["second"][:, 0]
    expected = roc_auc_score(rows.y > 1, np.round(rows.y + 9 * values))
    assert result.metrics["auc"] == pytest.approx(expected, abs=1e-12)


def test_warm_start_from_tensorflow_1_with_a_map_a_filter_and_freezing(tmp_path, messages):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("old/first", initializer=np.full((4, 8), 0.25, "f"))
        parts = v1.fixed_size_partitioner(3)
        v1.get_variable("table", [30, 8], initializer=v1.ones_initializer(), partitioner=parts)
        v1.get_variable("second", [5])
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "old" / "model"))
    start = trainer.WarmStart(tmp_path / "old", exclude="second", name_map={"first": "old/first"})
    jobs.train(tmp_path / "new", warm_start=start, freeze=["first", "^table$"])
    found = jobs.weights(tmp_path / "new")
    assert (found["first"] == 0.25).all() and (found["table"] == 1).all() and found["seen"].all()
    assert "loaded  first (from old/first)" in messages.text and "fresh   second" in messages.text


def test_an_id_outside_its_table_is_an_error(tmp_path):
    with pytest.raises(
        trainer.TrainerError, match="is outside table seen, whose ids run from 0 to 199"
    ):
        jobs.train(tmp_path, model=Witness(rows=200))


def test_synthetic_input_reads_once(tmp_path):
    class Counted(Rows):
        reads = 0

        def read(self, indices):
            self.reads += 1
            return super().read(indices)

    source = Counted()
    result = jobs.train(tmp_path, train_data=source, synthetic_input=True, max_steps=600)
    assert source.reads == 3  # for the schema, its check, and the one sample
    assert result.step == 600 and result.limited_by


@pytest.mark.slow
def test_a_stop_holds_until_the_goal_or_that_hook_changes(tmp_path):
    def train(patience, *others):
        hooks = [trainer.EarlyStopping("mae", patience, min_delta=99), *others]
        return jobs.train(tmp_path, eval_data=jobs.Rows(), epochs=6, hooks=hooks).step

    assert train(1) == train(1, trainer.Hook()) == 32
    assert train(3) == 64
    assert jobs.train(tmp_path, epochs=6).step == 96


def test_a_failed_export_is_an_error_and_a_rerun_mends_it(tmp_path):
    (tmp_path / "export").touch()
    with pytest.raises(trainer.ConfigError, match=r"Cannot export.*so far is saved"):
        jobs.train(tmp_path, export=True)
    assert not (tmp_path / "result.json").exists()
    (tmp_path / "export").unlink()
    assert jobs.train(tmp_path, export=True).steps_redone == 0
    assert set(jobs.times_seen(tmp_path)) == {1} and list(tmp_path.glob("export/*/saved_model.pb"))


def test_the_best_stays_when_a_better_step_has_been_pruned(tmp_path):
    jobs.train(tmp_path, eval_data=jobs.Rows(), keep_best="mae")
    catalog = Catalog(RunDir(str(tmp_path)).manifests())
    History(RunDir(str(tmp_path)), catalog, Criterion("", "mae")).add(9, Scores({"mae": 0.0}))
    assert catalog.choose("best").position.step == 16


def test_a_value_that_its_type_cannot_hold_is_an_error(tmp_path):
    def source(rows):
        return trainer.ArraySource({"row": rows}, np.zeros(2))

    data = {"train_data": source(np.int32([1, 7])), "eval_data": source(np.int64([1, 2**32 + 7]))}
    with pytest.raises(trainer.DataError, match="holds 4294967303, which is no int32"):
        jobs.train(tmp_path, model=jobs.Tally(), **data)


@pytest.mark.parametrize(("mode", "ps", "remedy"), [("async", 1, "2 ps tasks"), ("sync", 2, None)])
def test_dense_variables_that_no_message_could_hold_are_refused(mode, ps, remedy):
    cluster = {"worker": ["a:1"], "ps": [f"b:{port + 1}" for port in range(ps)]}
    chosen = choose(mode, Topology(cluster, trainer.TaskSpec("worker", 0)))
    specs = [VariableSpec("huge", (550, 10**6), tf.float32, Kind.TRAINED, False)]
    with pytest.raises(trainer.ConfigError, match=remedy) if remedy else contextlib.nullcontext():
        chosen.check_fits(specs, None)
