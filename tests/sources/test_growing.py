"""A user's own GrowingSource has each row trained once, however it is written."""

import numpy as np
import pytest

import trainer
from tests.run.test_files import write_csv
from tests.run.test_parts import days, table_source
from tests.support import jobs


class Ranges(trainer.GrowingSource):
    """A part of numbered rows between each two `edges`."""

    def __init__(self, *edges):
        self.edges = edges

    def new_parts(self, taken):
        done = taken[-1].contents[1] if taken else 0
        pairs = zip(self.edges, self.edges[1:], strict=False)
        return [trainer.Part(f"{a} to {b}", [a, b]) for a, b in pairs if a >= done]

    def open_part(self, part):
        return trainer.ArraySource({"row": np.arange(*part.contents)})


def train(folder, source, **settings):
    """Gives the result, and the rows that were trained. None was trained twice."""
    result = jobs.train(folder, model=jobs.Tally(), train_data=source, **settings)
    seen = jobs.times_seen(folder)
    assert set(seen) <= {0, 1}
    return result, np.flatnonzero(seen).tolist()


def test_changing_a_taken_part_does_not_change_the_run(tmp_path):
    class InPlace(Ranges):
        def new_parts(self, taken):
            if not taken:
                return super().new_parts(taken)[:1]
            span = taken[-1].contents
            span[:] = span[1], self.edges[-1]
            return [trainer.Part("the rest", span)] if span[0] < span[1] else []

    train(tmp_path, InPlace(0, 32), max_steps=1)
    assert train(tmp_path, InPlace(0, 32, 64))[1] == list(range(64))


def test_parts_that_were_not_listed_in_time_are_named_and_trained_next(tmp_path):
    class Paged(Ranges):
        def new_parts(self, taken):
            return super().new_parts(taken)[:1]

    assert train(tmp_path, Paged(0, 16, 32))[0].parts_left == ["16 to 32"]
    result, rows = train(tmp_path, Paged(0, 16, 32))
    assert (result.parts_left, rows) == ([], list(range(32)))


def test_an_empty_part_and_one_that_is_not_admitted_are_skipped(tmp_path):
    class Picky(Ranges):
        def admit(self, part, taken, decode):
            if part.name != "16 to 32":
                return part
            decode(part)
            return None

    assert train(tmp_path, Picky(0, 16, 16, 32, 48))[1] == [*range(16), *range(32, 48)]


def test_a_part_that_is_split_keeps_its_evaluation_rows_out(tmp_path):
    class Split(Ranges):
        def open_part(self, part):
            return table_source(data, split="train")

    data = days(tmp_path / "data", write_csv, a=(0, 80))
    result, rows = train(tmp_path / "run", Split(0, 1), eval_data=table_source(data, split="eval"))
    assert (len(rows), result.metrics) == (64, {"loss": 0, "examples": 16})


def test_a_part_whose_weights_the_graph_would_not_take_is_refused(tmp_path):
    class Uneven(Ranges):
        def open_part(self, part):
            weights = np.full(16, 2.0) if part.contents[0] else None
            return trainer.ArraySource({"row": np.arange(*part.contents)}, None, weights)

    with pytest.raises(trainer.DataError, match="Only one of the parts '0 to 16' and '16 to 32'"):
        train(tmp_path, Uneven(0, 16, 32))
    assert list(jobs.times_seen(tmp_path)[:32]) == [1] * 16 + [0] * 16
