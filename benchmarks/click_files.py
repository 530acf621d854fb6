"""Writes the embedding workload's rows as arrays, CSV, Parquet and TFRecord.

Run as `python -m benchmarks.click_files FOLDER`, so that the harness never loads TensorFlow.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import tensorflow as tf

from benchmarks import data

FILES_A_FORMAT = 4
ZIPF_EXPONENT = 1.05


def generate() -> data.Arrays:
    """Zipf-distributed ids, scattered over each table, and labels that depend on them."""
    random = np.random.default_rng(0)
    rows = data.CLICK_ROWS + data.HELD_OUT_CLICKS
    odds = np.arange(1, data.TABLE_ROWS + 1) ** -ZIPF_EXPONENT
    columns, logits = [], np.zeros(rows)
    for _ in data.COLUMNS:
        by_rank = random.permutation(data.TABLE_ROWS)
        columns.append(random.choice(by_rank, rows, p=odds / odds.sum()))
        logits += random.normal(0, 0.4, data.TABLE_ROWS)[columns[-1]]
    labels = logits > random.logistic(size=rows)
    return np.stack(columns, axis=1).astype(np.int32), labels.astype(np.int32)


def write_records(path: Path, names: list[str], rows: np.ndarray) -> None:
    example = tf.train.Example()
    cells = [example.features.feature[name].int64_list.value for name in names]
    for cell in cells:
        cell.append(0)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for row in rows.tolist():
            for cell, value in zip(cells, row, strict=True):
                cell[0] = value
            writer.write(example.SerializeToString())


def write(folder: Path) -> None:
    ids, labels = generate()
    names, count = [*data.COLUMNS, "label"], data.CLICK_ROWS
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "test.npz", ids=ids[count:], labels=labels[count:])
    ids, labels = ids[:count], labels[:count]
    for index, rows in enumerate(np.split(np.column_stack([ids, labels]), FILES_A_FORMAT)):
        table = pa.table(dict(zip(names, rows.T, strict=True)))
        pyarrow.csv.write_csv(table, folder / f"part-{index}.csv")
        pyarrow.parquet.write_table(table, folder / f"part-{index}.parquet")
        write_records(folder / f"part-{index}.tfrecord", names, rows)
    # Last, because its presence says that the folder is complete.
    np.savez(folder / "partial.npz", ids=ids, labels=labels)
    (folder / "partial.npz").rename(folder / "train.npz")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
