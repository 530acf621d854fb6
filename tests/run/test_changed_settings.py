"""On resume, every setting of every file source either takes effect or is refused."""

import inspect

import numpy as np
import pytest

import trainer
from tests.support import jobs, records, tables
from trainer.sources.bound import BoundSource, describe
from trainer.sources.from_files import arranged, continued

REFUSED = object()
ROWS = 40
TEXT = "n,price,town,day,w,y\n" + "".join(
    f'{i}.5,"1,{i:03}","Köln\\\\{i % 3}",0{i % 9 + 1}/02/2024,{i + 1},{i % 2}\n'
    for i in range(ROWS)
)
BEGUN_WITH = {trainer.TableSource: {"date_format": "%m/%d/%Y"}}
# For each setting: another value, and what it raises. With None, it gives other rows.
CHANGES = {
    trainer.TableSource: {
        "label": ("w", REFUSED),
        "weight": ("w", trainer.ConfigError),
        "split": ("train", None),
        "task": ("regression", REFUSED),
        "types": ({"n": "category"}, REFUSED),
        "features": (["n"], REFUSED),
        "keys": (True, REFUSED),
        "missing": (["3.5"], None),
        "max_vocabulary": (2, REFUSED),
        "hash_buckets": (7, REFUSED),
        "separator": (";", trainer.DataError),
        "quoting": ("backslash", None),
        "header": (False, trainer.DataError),
        "skip_lines": (2, None),
        "encoding": ("cp1251", None),
        "decimal": (",", None),
        "date_format": ("%d/%m/%Y", None),
    },
    trainer.NpzSource: {
        "label": (["label", "w"], REFUSED),
        "weight": ("w", trainer.ConfigError),
        "features": (["x"], REFUSED),
    },
    trainer.TFRecordSource: {
        "label": ([], REFUSED),
        "weight": ("w", trainer.ConfigError),
        "features": ({"x": trainer.Feature(dtype="int64"), "w": None}, REFUSED),
    },
    trainer.YouTube8MSource: {"classes": (10, REFUSED)},
    trainer.IdxSource: {},
}
# These choose the files or their records, as test_new_files.py and tests/sources show.
ABOUT_FILES = {"files", "eval_files", "parts", "exclude", "max_corrupt_records"}
IDX_PATHS = {"folder", "split", "images", "labels"}


def write(kind, folder):
    x = np.arange(ROWS) / 7
    if kind is trainer.TableSource:
        return tables.save(folder, TEXT)
    if kind is trainer.NpzSource:
        np.savez(folder / "a.npz", x=x, w=x + 1, label=np.arange(ROWS) % 2)
        return folder / "a.npz"
    rows = [{"x": value, "w": value + 1, "label": 1} for value in x]
    if kind is trainer.YouTube8MSource:
        rows = [{"id": "a", "labels": [1], "mean_rgb": np.ones(1024), "mean_audio": np.ones(128)}]
    return records.write_records(folder / "a.tfrecord", map(records.example, rows))


def rows_of(source, schema):
    bound = BoundSource(arranged(source), continued(schema, source, None))
    features, _, weights = bound.read(np.arange(bound.rows))
    return repr(({name: values.tolist() for name, values in features.items()}, weights))


@pytest.mark.parametrize("kind", CHANGES)
def test_no_setting_is_left_out_of_these_tests(kind):
    others = IDX_PATHS if kind is trainer.IdxSource else set()
    assert set(inspect.signature(kind).parameters) - ABOUT_FILES - others == set(CHANGES[kind])


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in CHANGES for name in CHANGES[k]])
def test_a_changed_setting_takes_effect_or_is_refused(tmp_path, kind, name):
    path, (value, outcome) = write(kind, tmp_path), CHANGES[kind][name]
    settings = BEGUN_WITH.get(kind, {})
    schema = describe(kind(path, **settings))
    before = rows_of(kind(path, **settings), schema)
    changed = kind(path, **settings | {name: value})
    if outcome is REFUSED:
        with pytest.raises(trainer.ConfigError, match=rf"{kind.__name__}\.{name} .*the run"):
            rows_of(changed, schema)
    elif outcome:
        with pytest.raises(outcome):
            rows_of(changed, schema)
    else:
        assert rows_of(changed, schema) != before


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        ("tbd,a,1", {"missing": ["tbd"]}),
        ("1.5,a,maybe", {"missing": ["maybe"]}),
        ('1.5,a,1\n2.5,"b', {"quoting": "none", "missing": []}),
    ],
)
def test_the_remedy_that_an_error_gives_works_in_the_same_run(tmp_path, cells, remedy):
    rows = "".join(f"{i}.25,{'ab'[i % 2]},{i % 2}\n" for i in range(ROWS))
    schema = describe(trainer.TableSource(tables.save(tmp_path, f"x,t,y\n{rows}", "1.csv")))
    cells += ",1" * ("quoting" in remedy)
    later = tables.save(tmp_path, f"x,t,y\n{rows}{cells}\n", "2.csv")
    with pytest.raises(trainer.DataError, match=f"TableSource.{next(iter(remedy))}"):
        rows_of(trainer.TableSource(later), schema)
    source = trainer.TableSource(later, **remedy)
    assert BoundSource(source, continued(schema, source, None)).rows >= ROWS


@pytest.mark.slow
def test_a_new_missing_mark_is_kept_with_the_run_and_reaches_predict(shell):
    x = np.sin(np.arange(ROWS))
    tables.write(shell.folder / "data/1.csv", x=x, y=(x > 0) * 1)
    tables.job(shell.train_dir, shell.folder / "data", epochs=1).run()
    tables.write(shell.folder / "data/2.csv", x=["tbd", "", 0.5], y=[1, 1, 0])
    source = {"missing": ["tbd"]}
    tables.job(shell.train_dir, shell.folder / "data", source, epochs=1, export=True).run()
    _, marked, empty, other = shell.run("predict", "--input=data/2.csv").stdout.splitlines()
    assert marked == empty != other


def test_a_warm_start_that_comes_too_late_is_refused(tmp_path):
    jobs.train(tmp_path / "a", max_steps=1)
    with pytest.raises(trainer.ConfigError, match="has begun already, without one"):
        jobs.train(tmp_path / "a", max_steps=2, warm_start=tmp_path / "a")
    jobs.train(tmp_path / "b", max_steps=0, warm_start=tmp_path / "a")
    with pytest.raises(trainer.ConfigError, match=f"has begun already, from {tmp_path}/a"):
        jobs.train(tmp_path / "b", warm_start=trainer.WarmStart(tmp_path / "a", exclude="seen"))
    assert jobs.train(tmp_path / "b", max_steps=1, warm_start=f"{tmp_path}/a/").step == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train_data": jobs.Rows(), "accept_parts": ["a"]}, "accept_parts is about new data"),
        ({"model": trainer.WideAndDeep(min_count=2)}, "for keyed columns"),
        ({"follow_secs": 1e-3, "keep_best": "auc"}, "keep_best needs rows to evaluate on"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(tmp_path, monkeypatch, settings, words):
    monkeypatch.setattr("trainer.sources.file_parts._LEAST_FOLLOW_SETTLE_SECS", 0)
    path = tables.save(tmp_path, tables.text())
    with pytest.raises(trainer.ConfigError, match=words):
        tables.job(tmp_path / "run", path, **settings).run()
    assert not list(tmp_path.glob("run/model.*"))
