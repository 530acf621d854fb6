"""A small table with a column of each kind, and ways to save it."""

import csv

import pyarrow as pa
import pyarrow.parquet

import trainer
from tests.support import records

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


def values(path, schema=None, **settings):
    """The schema, and each column's values as the model's features say that they were.

    Vocabularies must hold every value. A list with weights is a dict.
    """
    schema, features, labels = records.read_all(trainer.TableSource(path, **settings), schema)
    found = {}
    for column in schema.table.inputs:
        own, words = features[column.name], ["", *column.vocabulary, None]
        if column.type == "category":
            found[column.name] = [words[min(index, len(words) - 1)] for index in own]
        elif column.type == "list":
            rows = [[words[index] for index in row[row > 0]] for row in own]
            if column.has_weights:
                weights = (features[f"{column.name}/weight"] * column.scale).astype(float).round(4)
                rows = [dict(zip(*each, strict=False)) for each in zip(rows, weights, strict=True)]
            found[column.name] = rows
        else:
            found[column.name] = (own.astype(float) * column.scale + column.mean).tolist()
    if schema.classes:
        found[schema.label_name] = [schema.classes[index] for index in labels]
    return schema, found
