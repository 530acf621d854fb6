"""A small table with a column of each kind, and ways to save it."""

import csv

import pyarrow as pa
import pyarrow.parquet

import trainer

HEADER = ["age", "town", "price", "tags", "day", "bought"]
TOWNS = ["Zürich", "New York", "", "Köln"]
TAGS = ["red|green", "blue", "", "green|blue|red", "red", "blue|red", "green|red", "green"]
ROWS = [
    [
        "" if i == 5 else str(20 + i % 9),
        TOWNS[i % 4],
        f"{i * 137.25 - 50:.2f}",
        TAGS[i % 8],
        f"2024-03-{1 + i % 28:02d}",
        ["no", "yes"][i % 3 == 0],
    ]
    for i in range(40)
]


def text(rows=ROWS, header=HEADER, separator=",", cell=lambda column, value: value):
    lines = [[cell(i, value) for i, value in enumerate(row)] for row in rows]
    return "".join(separator.join(line) + "\n" for line in [*filter(None, [header]), *lines])


def save(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write(path, **columns):
    """As Parquet or CSV, by the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.table(columns), path)
        return path
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def job(folder, path, source=None, **settings):
    """The Trainer that tabular.gin makes, in this process."""
    train, held = (trainer.TableSource(path, split=s, **source or {}) for s in ("train", "eval"))
    defaults = {
        "model": trainer.WideAndDeep(),
        "train_data": train,
        "eval_data": held,
        "optimizer": trainer.Adagrad(0.1, initial_accumulator=0.001),
        "patience": 5,
        "export": False,
    }
    return trainer.Trainer(None, trainer.TaskSpec("worker", 0), folder, **defaults | settings)
