"""From raw files to predictions, by the commands."""

import csv
import io
import json
import select
import subprocess
import sys
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import trainer
from tests.support import harness, jobs, records
from tests.support.tables import HEADER, ROWS, TOWNS, save, text
from trainer.features.encoding import stored_spellings
from trainer.schema import Column
from trainer.serving.predict import frames, signature

NAMES = ["age", "town name", "price (€)", *HEADER[3:]]
ROW = dict(zip(NAMES, [20, TOWNS[0], -50, ["red", "green"], "2024-03-01"], strict=False))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with harness.Shell(tmp_path_factory.mktemp("table")) as shell:
        save(shell.folder, text(header=NAMES))
        shell.run(
            "--gin_file=tabular.gin", "--gin.TRAIN_DATA=table.csv", "--gin.EVAL_DATA=table.csv"
        )
        yield shell


def table(output):
    return list(csv.DictReader(io.StringIO(output)))


@pytest.fixture(scope="module")
def predictions(trained):
    return table(trained.run("predict", "--input=table.csv").stdout)


def test_predictions_reproduce_the_evaluation(trained, predictions):
    assert list(predictions[0]) == ["class", "probability_no", "probability_yes"]
    pairs = list(zip(predictions, ROWS, strict=True))
    loss = -np.mean([np.log(float(found[f"probability_{row[-1]}"])) for found, row in pairs])
    accuracy = np.mean([found["class"] == row[-1] for found, row in pairs])
    metrics = trained.result()["metrics"]
    assert (loss, accuracy) == pytest.approx((metrics["loss"], metrics["accuracy"]), abs=1e-5)


def test_python_takes_a_frame_a_table_or_a_dict(trained, predictions):
    predictor, frame = (
        trainer.Predictor(trained.train_dir),
        pd.read_csv(trained.folder / "table.csv"),
    )
    typed = frame.assign(day=pd.to_datetime(frame.day), tags=frame.tags.str.split("|"))
    typed["town name"] = typed["town name"].astype("category")
    mixed = {**frame.to_dict("list"), "age": ["20", *frame.age[1:]]}
    expected = [float(row["probability_yes"]) for row in predictions]
    odd = frame.assign(unused=object(), day=typed.day.dt.to_period("D")).set_index("town name")
    for rows in (frame, typed, pa.Table.from_pandas(frame), mixed, odd):
        found = predictor.predict(rows)
        assert found["class"].tolist() == [row["class"] for row in predictions]
        np.testing.assert_allclose(found["probabilities"][:, 1], expected, atol=1e-6)
    assert frames._plain("nan") == "nan" and frames._plain(np.float32("nan")) is None
    assert predictor.predict(frame[:0])["probabilities"].shape == (0, 2)
    for rows, words in [
        (ROW, "one length"),
        (frame.to_dict(), "of lists"),
        (frame[["age"]], "no column"),
    ]:
        with pytest.raises(trainer.DataError, match=words):
            predictor.predict(rows)


@pytest.mark.slow
def test_launch_from_python_and_lines_that_follow_its_exports(tmp_path):
    def launch(steps, *others):
        bindings = [f"Trainer.max_steps={steps}", "Trainer.export=True", "Trainer.model=@Tally()"]
        return trainer.launch(
            tmp_path, gin_file=jobs.CONFIG, gin_bindings=[*bindings, *others], ps=0
        )

    with pytest.raises(trainer.ConfigError, match=r"^Trainer\.batch_size is 0"):
        launch(16, "Trainer.batch_size=0")
    assert launch(16).examples == 256
    command = [sys.executable, "-m", "trainer", "predict", f"--train_dir={tmp_path}"]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def times_seen():
            process.stdin.write(b'{"row": 3, "x": [0, 0, 0, 0]}\n')
            assert select.select([process.stdout], [], [], 120)[0]
            return round(json.loads(process.stdout.readline())["seen"] * 64 * 16)

        assert times_seen() == 1
        jobs.train(tmp_path, model=jobs.Tally(), max_steps=32, export=True)
        assert times_seen() == 2


def test_no_label_no_header_and_a_key_that_stays_text(trained, predictions):
    save(trained.folder, text([row[:-1] for row in ROWS], None), "bare.csv")
    assert table(trained.run("predict", "--input=bare.csv").stdout) == predictions
    keys = ["=1+1", "007", "NA", "-5", "@x", *"a" * 35]
    rows = [[*row[-2::-1], key] for row, key in zip(ROWS, keys, strict=True)]
    save(trained.folder, text(rows, [*NAMES[-2::-1], "ref"]), "keyed.csv")
    trained.run("predict", "--input=keyed.csv", "--key=ref", "--output=out/keyed.csv")
    found = table((trained.folder / "out" / "keyed.csv").read_text())
    assert [row.pop("ref") for row in found][:5] == ["'=1+1", "007", "NA", "-5", "'@x"]
    assert found == predictions


def test_a_bad_file_leaves_the_earlier_output(trained):
    save(trained.folder, text(header=NAMES).replace("age", "years"), "bad.csv")
    output = save(trained.folder, "earlier", "kept.csv")
    assert "no column 'age'" in trained.refused("predict", "--input=bad.csv", "--output=kept.csv")
    assert output.read_text() == "earlier"


@pytest.mark.slow
def test_json_lines_are_answered_as_they_come(trained, predictions):
    command = [sys.executable, "-m", "trainer", "predict", f"--train_dir={trained.train_dir}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:

        def ask(line):
            process.stdin.write(line.encode() + b"\n")
            assert select.select([process.stdout], [], [], 120)[0]
            return json.loads(process.stdout.readline())

        assert "Line 1" in ask("{oops")["error"]
        expected = float(predictions[0]["probability_yes"])
        assert ask(json.dumps(ROW))["probabilities"]["yes"] == pytest.approx(expected, abs=1e-6)
        process.stdin.close()
        assert process.wait(60) == 2 and process.stderr.read().startswith(b"Error: 1 line")


def test_json_lines_take_a_column_from_their_folder_and_count_remarks(trained, predictions):
    folder = trained.folder / "age=20"
    folder.mkdir()
    row = {name: value for name, value in ROW.items() if name != "age"}
    (folder / "part.jsonl").write_text(f"{json.dumps(row)}\n# the end\n")
    answered = trained.run("predict", "--input=age=20/part.jsonl")
    (found,) = table(answered.stdout)
    assert float(found["probability_yes"]) == pytest.approx(
        float(predictions[0]["probability_yes"])
    )
    assert "2 records: 1 answered, 1 skipped as a # remark" in answered.stderr


def test_both_signatures_take_raw_features(trained, predictions):
    model = tf.saved_model.load(str(next(trained.train_dir.glob("export/*"))))
    row = {**ROW, "age": 20.0, "price (€)": -50.0, "day": 19783.0}
    raw = model.signatures["serving_default"](**{n: tf.constant([v]) for n, v in row.items()})
    parsed = model.signatures["examples"](examples=tf.constant([records.example(row)]))
    for outputs in (raw, parsed):
        expected = float(predictions[0]["probability_yes"])
        assert float(outputs["probabilities"][0, 1]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_a_model_of_arrays_reads_npz_csv_records_and_json(shell):
    shell.run("--gin.Trainer.epochs=3")
    _, features, labels = records.read_all(trainer.DigitsSource(split="eval"))
    ((name, pixels),) = features.items()
    flat = pixels.reshape(len(pixels), -1)
    np.savez(shell.folder / "a.npz", **features)
    np.savetxt(shell.folder / "a.csv", np.column_stack([flat, labels]), "%g", ",")
    records.write_records(shell.folder / "a.tfrecord", [records.example({name: r}) for r in flat])
    save(shell.folder, "".join(json.dumps({name: r}) + "\n" for r in flat.tolist()), "a.jsonl")
    for path in shell.folder.glob("a.*"):
        found = [int(row["class"]) for row in table(shell.run("predict", f"--input={path}").stdout)]
        assert np.mean(found == labels) == pytest.approx(shell.result()["metrics"]["accuracy"])


@pytest.mark.skipif(not harness.ADULT.is_dir(), reason="needs ../shared/data/adult, or $ADULT_DIR")
@pytest.mark.slow
def test_adult_unedited_on_a_cluster(shell):
    data = [
        f"--gin.TRAIN_DATA={harness.ADULT / 'adult.data'}",
        f"--gin.EVAL_DATA={harness.ADULT / 'adult.test'}",
    ]
    roles = ["--workers=2", "--ps=2", "--evaluator"]
    config = ["--gin_file=tabular.gin", "--gin.Trainer.patience=2"]
    shell.start("launch", *roles, *config, *data).wait(secs=400)
    metrics = shell.result()["metrics"]
    assert metrics["accuracy"] >= 0.865 and metrics["auc"] >= 0.915
    found = table(shell.run("predict", f"--input={harness.ADULT / 'adult.test'}").stdout)
    lines = (harness.ADULT / "adult.test").read_text().splitlines()[1:-1]
    hits = [line.endswith(f" {row['class']}.") for line, row in zip(lines, found, strict=True)]
    assert (len(hits), np.mean(hits)) == (16_281, pytest.approx(metrics["accuracy"]))


@pytest.mark.slow
def test_a_named_signature_takes_only_what_it_needs(shell):
    class Towers(trainer.WideAndDeep):
        signatures = MappingProxyType({"town": ["town_id"]})

        def forward(self, features, context):
            return {**super().forward(features, context), "town_id": features["town"]}

    source = trainer.TableSource(save(shell.folder, text()))
    jobs.train(shell.train_dir, model=Towers(), train_data=source, export=True)
    served = tf.saved_model.load(str(next(shell.train_dir.glob("export/*"))))
    (expected,) = served.signatures["town"](town=tf.constant(TOWNS)).values()
    assert sorted(expected.numpy()) == [0, 1, 2, 3]
    save(shell.folder, text([[town, "1"] for town in TOWNS], ["town", "other"]), "a.csv")
    save(shell.folder, "".join(json.dumps({"town": town}) + "\n" for town in TOWNS), "a.jsonl")
    records.write_records(
        shell.folder / "a.tfrecord", [records.example({"town": t}) for t in TOWNS]
    )
    for path in shell.folder.glob("a.*"):
        found = table(shell.run("predict", f"--input={path}", "--signature=town").stdout)
        assert found == [{"town_id": str(number)} for number in expected.numpy()]
    assert "Did you mean 'town'" in shell.refused("predict", "--input=a.csv", "--signature=tow")
    Towers.signatures = {"town": ["townid"]}
    with pytest.raises(trainer.ConfigError, match="Did you mean 'town_id'"):
        jobs.train(shell.folder / "other", model=Towers(), train_data=source, export=True)
    assert not list(shell.folder.glob("other/model.*"))


def test_a_line_that_is_too_deep_or_too_large_gets_an_error_and_the_next_an_answer(shell):
    data = trainer.ArraySource({"row": np.int32([1, 7])}, np.zeros(2))
    jobs.train(shell.train_dir, model=jobs.Tally(), train_data=data, export=True)
    values = ["[" * 100_000 + "]" * 100_000, "[" * 500 + "]" * 500, 2**32 + 7, 1.5, 7]
    (lines := shell.folder / "lines").write_text("".join(f'{{"row": {v}}}\n' for v in values))
    answers = shell.run("predict", stdin=lines, code=2).stdout.splitlines()
    assert [list(json.loads(answer)) for answer in answers] == [["error"]] * 4 + [["seen"]]
    (shell.folder / "a.csv").write_text(f"row\n{2**32 + 7}\n")
    records.write_records(shell.folder / "a.tfrecord", [records.example({"row": 2**32 + 7})])
    for name in ("a.csv", "a.tfrecord"):
        assert "no int32" in shell.refused("predict", f"--input={name}")


def test_an_export_gets_whole_numbers_as_its_vocabulary_spells_them():
    column = Column(name="id", type="category", vocabulary=("4.8200000006e+10", "7"))
    words = np.array(["48200000006", "7"], object)
    assert signature._respelled(words, stored_spellings(column)).tolist() == [*column.vocabulary]
