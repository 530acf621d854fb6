"""Delta Lake tables, judged by how often each row's gradient was applied."""

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import trainer
from tests.support import days, jobs


class Lake:
    def __init__(self, folder, table=None, **options):
        self.path, self.train_dir = str(table or folder / "table"), folder / "run"
        self._options = options

    def append(self, start, stop, mode="append", label=0.5, shop=None):
        rows = np.arange(start, stop)
        shops = np.where(rows % 2, shop or "a b", shop or "c:d")
        columns = {"row": rows, "shop": shops, "y": rows * label}
        write_deltalake(self.path, pa.table(columns), mode=mode, **self._options)

    def compact_and_vacuum(self):
        table = DeltaTable(self.path)
        table.optimize.compact()
        assert table.vacuum(0, dry_run=False, enforce_retention_duration=False)

    def train(self, exclude=(), **settings):
        source = trainer.TableSource(self.path, label="y", types={"row": "raw"}, exclude=exclude)
        return jobs.train(self.train_dir, model=jobs.Tally(), train_data=source, **settings)

    def trained(self):
        """Each row's number, as often as it was trained."""
        return np.repeat(
            np.arange(256), jobs.times_seen(self.train_dir).round().astype(int)
        ).tolist()


@pytest.mark.parametrize("options", [{}, {"partition_by": "shop"}], ids=str)
def test_live_rows_and_then_each_append_are_trained_once_in_order(tmp_path, options):
    lake = Lake(tmp_path, **options)
    lake.append(200, 232)
    lake.append(0, 32, "overwrite")
    lake.train()
    lake.append(32, 64)
    DeltaTable(lake.path).optimize.compact()
    lake.append(64, 96)
    names = [part["name"] for part in lake.train().parts]
    assert names == ["version 1", "version 2", "version 4"]
    lake.compact_and_vacuum()
    assert lake.train().step == 6
    lake.append(96, 128)
    lake.train()
    assert lake.trained() == [*range(128)]


def test_a_rewrite_of_trained_rows_is_named_and_either_remedy_works(tmp_path, messages):
    lake = Lake(tmp_path)
    lake.append(0, 32)
    lake.train()
    DeltaTable(lake.path).delete("row < 16")
    lake.append(32, 64)
    with pytest.raises(trainer.DataError, match=r"rewritten trained rows in version 1.*exclude"):
        lake.train()
    lake.train(exclude=["version 1"])
    assert lake.trained() == [*range(64)]
    DeltaTable(lake.path).update({"y": "1"}, predicate="row = 40")
    lake.train(accept_parts=["version 3"])
    assert lake.trained() == sorted([*range(64), *range(32, 64)])
    DeltaTable(lake.path).delete("row < 32")
    lake.train()
    assert "has deleted rows in version 4" in messages.text


def test_rows_that_are_rewritten_before_their_turn_are_trained_as_they_are_then(tmp_path):
    lake = Lake(tmp_path, partition_by="shop")
    lake.append(0, 32)
    lake.train()
    lake.append(32, 96)
    DeltaTable(lake.path).delete("row >= 64")
    lake.train()
    assert lake.trained() == [*range(64)]


def test_untrained_rows_that_a_vacuum_has_mixed_with_trained_ones_are_named(tmp_path):
    lake = Lake(tmp_path)
    lake.append(0, 32)
    lake.train()
    lake.append(32, 64)
    lake.compact_and_vacuum()
    lake.append(64, 96)
    with pytest.raises(trainer.DataError, match="A vacuum has taken it before version 1"):
        lake.train()
    lake.train(exclude=["version 1"])
    assert lake.trained() == [*range(32), *range(64, 96)]


@pytest.mark.parametrize("rewrite", ["vacuum", "update", "compact and update"])
def test_rows_that_gave_way_to_a_later_version_outlast_a_restart(tmp_path, rewrite):
    lake = Lake(tmp_path, partition_by="shop")
    lake.append(0, 32)
    lake.train()
    for start, shop in [(32, "new"), (64, "new"), (96, "other")]:
        lake.append(start, start + 32, shop=shop)
    table = DeltaTable(lake.path)
    if rewrite != "update":
        table.optimize.compact(partition_filters=[("shop", "=", "new")])
    if rewrite == "vacuum":
        table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    else:
        table.update({"row": "200"}, predicate="row = 32")
    assert lake.train(max_steps=4).parts[-1]["name"] in ("version 2", "version 3")
    lake.train()
    changed = rewrite != "vacuum"
    assert lake.trained() == [*range(32), *range(32 + changed, 128), *[200] * changed]


def test_a_restore_is_named_and_an_excluded_version_never_comes_back(tmp_path):
    lake = Lake(tmp_path)
    lake.append(0, 32)
    lake.train()
    DeltaTable(lake.path).delete()
    DeltaTable(lake.path).restore(0)
    with pytest.raises(trainer.DataError, match="rewritten trained rows in version 2"):
        lake.train()
    DeltaTable(lake.path).delete()
    lake.append(32, 64)
    lake.append(64, 96)
    lake.compact_and_vacuum()
    with pytest.raises(trainer.DataError, match="A vacuum has taken it before version 5"):
        lake.train(exclude=["version 2", "version 4"])
    assert lake.trained() == [*range(32)]


def test_a_partition_column_that_no_folder_could_give_is_refused(tmp_path):
    write_deltalake(tmp_path, pa.table({"ad-slot": ["a"], "y": [1]}), partition_by="ad-slot")
    with pytest.raises(trainer.DataError, match="partitioned by 'ad-slot'"):
        trainer.TableSource(tmp_path, label="y").find_files()


def test_another_table_and_an_absurd_value_are_refused(tmp_path):
    lake = Lake(tmp_path)
    lake.append(0, 32)
    lake.train()
    lake.append(32, 64, label=1e30)
    with pytest.raises(trainer.DataError, match="can undo what the model has learnt"):
        lake.train()
    lake.path += "2"
    lake.append(0, 32)
    with pytest.raises(trainer.DataError, match="not the Delta table that the run has trained on"):
        lake.train()


def test_a_table_on_s3_is_held_out_of_and_predicted(bucket, tmp_path):
    lake = Lake(tmp_path, f"{bucket.url}/table", storage_options={"allow_http": "true"})
    lake.append(200, 256)
    lake.append(0, 200, "overwrite")
    train, held = (trainer.TableSource(lake.path, split=split) for split in ("train", "eval"))
    model = trainer.WideAndDeep()
    result = jobs.train(lake.train_dir, model=model, train_data=train, eval_data=held, export=True)
    assert result.examples + result.metrics["examples"] == 200
    flags = [f"--train_dir={lake.train_dir}", f"--output={tmp_path}/out.csv"]
    days.command("predict", f"--input={lake.path}", *flags)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 201
