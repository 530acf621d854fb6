"""A warm start between runs whose data was encoded differently."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support.marks import slow_but

ASKED = {"word": ["a", "b", "rare 1", "c"], "size": [1.0, 5.0, 9.0, 40.0], "cost": [3.0, 1, 7, 2]}


def table(path, words, scale=1, columns=("word", "size", "cost"), classes=("no", "yes")):
    random = np.random.default_rng(0)
    cells = {"word": random.choice(words, 400), "size": random.integers(10, size=400) * scale}
    cells["cost"] = random.normal(size=400) * scale
    cells["y"] = np.array(classes)[(cells["word"] == "a").astype(int)]
    rows = zip(*(cells[name] for name in (*columns, "y")), strict=True)
    path.write_text("\n".join(",".join(map(str, row)) for row in [(*columns, "y"), *rows]))
    return trainer.TableSource(path)


def run(folder, source, crosses=(), **settings):
    model, task = trainer.WideAndDeep(crosses=crosses), trainer.TaskSpec("worker", 0)
    settings = {"optimizer": trainer.Adagrad(0.3), "max_steps": 0, **settings}
    trainer.Trainer(None, task, folder, model=model, train_data=source, **settings).run()
    served = tf.saved_model.load(str(max(folder.glob("export/*")))).signatures["serving_default"]
    return served(**{name: tf.constant(values) for name, values in ASKED.items()})


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    return folder / "run", run(folder / "run", table(folder / "t.csv", list("aaab")), max_steps=30)


@pytest.mark.parametrize("form", slow_but(["run"], ["run", "export", "checkpoint alone"]))
def test_values_scaling_buckets_and_columns_keep_their_meaning(tmp_path, old, form):
    start, expected = old
    if form == "export":
        start = next(start.glob("export/*"))
    elif form == "checkpoint alone":
        for path in start.glob("model.ckpt-30.*"):
            shutil.copy(path, tmp_path / path.name.replace("model.", "copy [1]."))
        start = tmp_path / "copy [1].ckpt-30"
    source = table(tmp_path / "t.csv", list("ccccbbba"), 5, ("cost", "size", "word"))
    found = run(tmp_path / "run", source, warm_start=start)
    assert expected["probabilities"][0, 1] > 0.9 > 0.1 > expected["probabilities"][1, 1]
    np.testing.assert_allclose(found["logits"], expected["logits"], 1e-5)


@pytest.mark.slow
def test_a_new_value_gets_a_row_of_its_own(tmp_path, old):
    source = table(tmp_path / "t.csv", list("abc"))
    logits = run(tmp_path / "run", source, warm_start=old[0], max_steps=20)["logits"]
    saved = tf.train.load_variable(str(tmp_path / "run"), "wide/word")
    assert saved.shape == (5, 1) and saved[3] < saved[4] and logits[3] < 0


@pytest.mark.slow
def test_a_class_keeps_its_place(tmp_path, old):
    source = table(tmp_path / "t.csv", list("ab"), classes=("zero", "yes"))
    assert run(tmp_path / "run", source, warm_start=old[0])["class"][0] == b"yes"


@pytest.mark.slow
def test_ids_that_the_model_computes_with_stay_as_they_were(tmp_path, messages):
    crosses = [["word", "size"]]
    expected = run(tmp_path / "old", table(tmp_path / "a.csv", list("aaab")), crosses, max_steps=30)
    source = table(tmp_path / "b.csv", list("ccbba"))
    found = run(tmp_path / "new", source, crosses, warm_start=tmp_path / "old")
    np.testing.assert_allclose(found["logits"], expected["logits"], 1e-5)
    assert "1 new values of 'word' get no rows" in messages.text


def test_a_column_of_another_type_is_refused(tmp_path, old):
    table(tmp_path / "t.csv", list("ab"))
    source = trainer.TableSource(tmp_path / "t.csv", types={"cost": "raw"})
    with pytest.raises(trainer.ConfigError, match="'cost' is a raw, but was a number"):
        run(tmp_path / "run", source, warm_start=old[0])


def test_another_columns_table_is_refused(tmp_path, old):
    path = tmp_path / "t.csv"
    table(path, list("ba"))
    path.write_text(path.read_text().replace("word", "term", 1))
    start = trainer.WarmStart(old[0], name_map={"wide/term": "wide/word"})
    with pytest.raises(trainer.ConfigError, match="rows are for another column"):
        run(tmp_path / "run", trainer.TableSource(path), warm_start=start)


@pytest.mark.slow
def test_numbered_classes_keep_their_places_too(tmp_path):
    run(tmp_path / "old", table(tmp_path / "a.csv", list("ab"), classes=(1, 2)), max_steps=30)
    source = table(tmp_path / "b.csv", list("ab"), classes=(0, 1))
    assert run(tmp_path / "new", source, warm_start=tmp_path / "old")["class"][1] == b"1"
