"""An export with its updates applied is a whole export of the later step."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import days, harness, jobs, keyed_job
from tests.support.server import assert_same_outputs, exported
from trainer.base import mixing
from trainer.base.graphs import ConfigProto
from trainer.checkpoints import bundle, checkpoint, contents
from trainer.roles import publisher
from trainer.run.directory import RunDir
from trainer.serving import weights
from trainer.serving.export_graph import ExportGraph
from trainer.serving.following import Follower

IDS = np.arange(150).reshape(-1, 3) * 2**33


class Everything(keyed_job.Mixed):
    """Keys that are admitted and forgotten, a fixed table, the step, and all of a table's rows."""

    signatures = {"rows": ["keys", "vectors"]}  # noqa: RUF012

    def forward(self, features, context):
        outputs = super().forward(features, context)
        if not context.training:
            outputs["step"] = context.step + 0 * features["ids"][:, 0]
            outputs["keys"], outputs["vectors"] = context.embedding_rows("gated")
        return outputs


class Watch(jobs.AwaitWrite):
    """Follows the run after each step, and copies it at some."""

    def __init__(self, folder, steps):
        self.follower = Follower(RunDir(str(folder / "run")), ConfigProto())
        self.answers, self._folder, self._steps = {}, folder, steps

    def after_step(self, report):
        super().after_step(report)
        self.follower.poll()
        model = self.follower.model
        if model and model.step in self._steps:
            self.answers[model.step] = answers(model)
            shutil.copytree(self._folder / "run", self._folder / str(model.step))


def answers(model):
    raw = model.run("serving_default", {"ids": IDS}, ["step", "total"])
    return raw | model.run("rows", {}, ["keys", "vectors"])


def tensors_of(log, number):
    index = harness.read_json(log / f"{number}.json")["files"][-1]
    return dict(tf.train.list_variables(str(log / index.removesuffix(".index"))))


def whole_export(train_dir, **settings):
    job = {"model": Everything(), "train_data": keyed_job.Drift(), **settings}
    folder = trainer.Trainer(None, trainer.TaskSpec("worker"), train_dir, **job).export("latest")
    raw = exported(folder, ids=IDS)
    return {"step": raw["step"], "total": raw["total"], **exported(folder, "rows")}


@pytest.mark.slow
def test_updates_lead_to_each_step_and_on_to_the_next_export(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_MOST_DELTAS", 4)
    watch = Watch(tmp_path, [9, 19])
    job = {"model": Everything(), "train_data": keyed_job.Drift(), "update_secs": 1e-9}
    jobs.train(
        tmp_path / "run", **job, export=True, hooks=[watch], max_steps=21, checkpoint_steps=8
    )
    for step in (9, 19):
        assert_same_outputs(watch.answers[step], whole_export(tmp_path / str(step)))
    assert set(watch.answers[9]["keys"]) - set(watch.answers[19]["keys"]), "none was forgotten"

    late = Follower(RunDir(str(tmp_path / "19")), ConfigProto())
    shutil.rmtree(max((tmp_path / "19" / "export").iterdir()))
    shutil.rmtree(tmp_path / "9")
    assert_same_outputs(answers(late.require_newest()), watch.answers[19])

    first, last = sorted((tmp_path / "run" / "export").iterdir())
    watch.follower.poll()
    assert (watch.follower.model.folder, watch.follower.loads) == (str(last), 1)
    assert_same_outputs(
        answers(watch.follower.model), whole_export(tmp_path / "run", update_secs=1)
    )
    assert not (tmp_path / "run" / "updates" / first.name).exists()
    names = tensors_of(tmp_path / "19" / "updates" / first.name, 3)
    assert not [name for name in names if "candidates" in name or "SGD" in name]


@pytest.mark.parametrize("seed", range(3))
def test_keyed_rows_are_added_forgotten_and_used_again(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(weights, "_SPARE_ROWS", 1)
    monkeypatch.setattr(weights, "_LONG_RUN", 3)
    empty = {"t/index": np.int64([]), "t/last_steps": np.int64([]), contents.ADDED + "t": 0}
    with bundle.draft(str(tmp_path / "variables")) as draft:
        draft.add(bundle.integers(name, value) for name, value in empty.items())
        draft.add([(bundle.TensorInfo("t", (0, 1), tf.float32).whole(), np.zeros((0, 1), "f"))])
        draft.merge("variables")
    held, expected = weights.Weights(str(tmp_path), ["t", "t/index", "t/index/rows"]), {}
    random, step, most = np.random.default_rng(seed), 0, 0
    for _ in range(200):
        changes = weights.Changes()
        for _ in range(random.integers(1, 3)):
            step += random.choice([1, 1, 1, 9])
            keys = np.unique(random.integers(step, step + 40, random.integers(12)))
            vectors = random.random((len(keys), 1), "f")
            ids = np.stack([keys, np.full(len(keys), step)], 1)
            changes.rows.setdefault("t", []).append((ids, vectors))
            expected |= {key: (step, v[0]) for key, v in zip(keys.tolist(), vectors, strict=True)}
        most = max(most, len(expected))
        changes.whole = {contents.OLDEST + "t": np.int64(step - 5)}
        expected = {key: entry for key, entry in expected.items() if entry[0] >= step - 5}
        held.apply(held.prepare(changes))
        index, rows = held.arrays["t/index"], held.arrays["t/index/rows"]
        found = dict(zip(mixing.unmix(index).tolist(), held.arrays["t"][rows, 0], strict=True))
        assert found == {key: value for key, (_, value) in expected.items()}
        assert (index[1:] > index[:-1]).all() and len(held.arrays["t"]) <= most


@pytest.mark.slow
def test_other_code_gets_a_whole_export_and_a_restart_only_the_changed_rows(tmp_path):
    class Doubled(jobs.Tally):
        def forward(self, features, context):
            seen = super().forward(features, context)["seen"]
            return {"seen": seen if context.training else 2 * seen}

    def train(model, steps, **settings):
        job = {"export": True, "update_secs": 1e-9, "hooks": [jobs.AwaitWrite()], **settings}
        jobs.train(tmp_path, model=model, max_steps=steps, **job)
        return sorted((tmp_path / "export").iterdir())

    with pytest.raises(RuntimeError, match="the hook broke"):
        train(jobs.Tally(), 9, hooks=[jobs.AwaitWrite(), jobs.At(5, "raise")])
    (log,) = (tmp_path / "updates").iterdir()
    (log / "3.json").unlink()
    assert len(train(jobs.Tally(), 9)) == 2
    before, after = (harness.read_json(log / f"{number}.json")["step"] for number in (2, 3))
    # The rows of a step that is taken during the write may come too, as they were before it.
    (count,) = tensors_of(log, 3)["trainer/changes/0/ids/seen"]
    assert count / 16 - (after - before) in (0, 1)
    assert len(train(Doubled(), 12)) == 4
    found = trainer.Predictor(tmp_path).predict({"row": range(256), "x": np.zeros((256, 4))})[
        "seen"
    ]
    np.testing.assert_equal(found, 2 * jobs.weights(tmp_path)["seen"])


def test_settings_that_would_do_nothing_are_refused(tmp_path):
    with pytest.raises(trainer.ConfigError, match=r"remove Trainer\.update_secs"):
        jobs.train(tmp_path, update_secs=1)
    with pytest.raises(trainer.ConfigError, match=r"Set Trainer\.update_secs"):
        jobs.train(tmp_path, export=True, export_secs=60)


@pytest.mark.parametrize(
    "forward",
    [
        lambda a, b: {"y": tf.stack([a, b], 1)},
        lambda a, b: {"y": a, "z": b},
        lambda a, b: {"y": tf.cond(a[0] > b[0] + a[0] * b[0], lambda: a - b, lambda: b / a)},
    ],
)
def test_an_exports_digest_sees_two_things_change_places(forward):
    def digest(order):
        class Pair(trainer.Model):
            def forward(self, features, context):
                own = [features["x"] * tf.compat.v1.get_variable(name, []) for name in "ab"]
                return forward(*own[::order])

        schema = trainer.Schema(features={"x": trainer.Feature(dtype="float32")})
        tensors = {name: bundle.TensorInfo(name, (), tf.float32) for name in "ab"}
        return ExportGraph(Pair(), schema, 0, tensors).digest(1)

    assert digest(1) == digest(1) != digest(-1)


def test_short_parts_one_after_another_do_not_put_off_an_export(tmp_path, monkeypatch):
    class Ticking(trainer.Hook):
        def after_step(self, report):
            clock.now += 1

    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    monkeypatch.setattr(publisher, "time", clock)
    run = days.Run(tmp_path, export=True, update_secs=days.STEPS + 1.5, hooks=[Ticking()])
    run.train(0, 1, 2)
    assert [export["step"] for export in run.history()["exports"]] == [days.STEPS + 2, 12]


@pytest.mark.slow
def test_the_weights_that_patience_chose_are_served_and_damage_is_never_passed_over(tmp_path):
    class Worse(jobs.Tally):
        def metrics(self, outputs, labels):
            return {"error": outputs["seen"]}

    class Tick(trainer.Hook):
        def after_evaluation(self, report):
            clock.now += 10

    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    job = {"model": Worse(), "eval_data": jobs.Rows(), "patience": 2, "keep_best": "error"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publisher, "time", clock)
        result = jobs.train(tmp_path, **job, hooks=[Tick()], export=True, update_secs=5)
    first, last = sorted((tmp_path / "export").iterdir())
    assert (tmp_path / "updates" / first.name / "1.json").exists()
    assert trainer.Predictor(tmp_path).step == result.chosen_step == 16

    follower = Follower(RunDir(str(tmp_path)), ConfigProto())
    (last / "saved_model.pb").write_bytes(b"")
    follower.poll()
    assert follower.model.folder == str(first) and "is damaged" in follower.problem
    shutil.rmtree(last)
    (tmp_path / "updates" / first.name / "1.json").rename(
        tmp_path / "updates" / first.name / "9.json"
    )
    with pytest.raises(trainer.ConfigError, match=r"1\.json is missing\. Run `export`"):
        trainer.Predictor(tmp_path)
