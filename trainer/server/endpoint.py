"""One signature of a served model: its inputs by name, and its answers to a batch of requests."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from trainer.errors import DataError
from trainer.server import limits
from trainer.server.batching import Job
from trainer.server.inputs import Input, is_base64
from trainer.serving.dry_run import has_fixed_length
from trainer.serving.loaded import LoadedExport

T = TypeVar("T")
Arrays: TypeAlias = dict[str, np.ndarray]
_log = logging.getLogger(__name__)
# A signature's first batches are checked, and then one in so many.
_FIRST_CHECKS, _CHECK_PERIOD = 16, 100
_ROUNDING = 1e-5


class Endpoint:
    """Answers requests together, unless that is seen to change their answers."""

    def __init__(self, model: LoadedExport, name: str) -> None:
        self.model, self.name = model, name
        definition = model.signatures[name]
        self.method: str = definition.method_name
        self.inputs = [
            Input(each, model.features.get(each, each), info, model.schema)
            for each, info in sorted(definition.inputs.items())
        ]
        self.outputs = sorted(definition.outputs)
        self._may_join = bool(self.inputs) and not any(
            map(has_fixed_length, definition.outputs.values())
        )
        self._joined = 0

    @property
    def step(self) -> int | None:
        return self.model.step

    def from_instances(self, instances: object) -> Arrays:
        """Takes JSON with an entry for each row. A lone input needs no name."""
        if not (isinstance(instances, list) and instances):
            raise DataError('"instances" must be a list with an entry for each row.')
        limits.check_count("rows", len(instances), limits.MOST_ROWS)
        if not all(type(row) is dict and not is_base64(row) for row in instances):
            return self._from_unnamed(instances)
        return {
            each.name: each.from_json([_entry(row, each) for row in instances])
            for each in self.inputs
        }

    def from_columns(self, columns: object) -> Arrays:
        """Takes JSON with an entry for each input."""
        if not isinstance(columns, dict) or is_base64(columns):
            return self._from_unnamed(columns)
        return self.from_named(columns, _from_column)

    def from_named(
        self, given: Mapping[str, T], convert: Callable[[Input, T], np.ndarray]
    ) -> Arrays:
        """Inputs that the signature does not take are ignored, as a run may have dropped them."""
        found = {each: _entry(given, each) for each in self.inputs}
        arrays = {each.name: convert(each, v) for each, v in found.items() if v is not None}
        rows = {len(values) for values in arrays.values()}
        if self.inputs and (len(rows) != 1 or 0 in rows):
            raise DataError("Give each input the same number of rows, and at least one.")
        for each in (each for each in self.inputs if each.name not in arrays):
            arrays[each.name] = each.from_json([None] * max(rows))
        return arrays

    def job(self, inputs: Arrays) -> Job[Arrays, Arrays]:
        shape = tuple(inputs[each.name].shape[1:] for each in self.inputs)
        return Job(self, shape, _rows(inputs), inputs)

    def answer(self, questions: list[Arrays]) -> list[Arrays]:
        if self._may_join and len(questions) > 1:
            answers = self._answer_together(questions)
            if answers:
                return answers
            self._may_join = False
            _log.warning(
                "In the signature %r, a row's answer depends on the other rows. So each request is "
                "now computed by itself.",
                self.name,
            )
        return list(map(self._run, questions))

    def _answer_together(self, questions: Sequence[Arrays]) -> list[Arrays] | None:
        joined = {name: np.concatenate([each[name] for each in questions]) for name in questions[0]}
        outputs, rows = self._run(joined), _rows(joined)
        if any(values.shape[:1] != (rows,) for values in outputs.values()):
            return None
        edges = itertools.pairwise(itertools.accumulate(map(_rows, questions), initial=0))
        answers = [{name: v[start:stop] for name, v in outputs.items()} for start, stop in edges]
        if self._joined < _FIRST_CHECKS or self._joined % _CHECK_PERIOD == 0:
            if not all(_are_close(answers[n], self._run(questions[n])) for n in (0, -1)):
                return None
            # Equal requests could hide it.
            if _are_close(answers[0], answers[-1]) and self._joined < _FIRST_CHECKS:
                return answers
        self._joined += 1
        return answers

    def _run(self, inputs: Arrays) -> Arrays:
        return self.model.run(self.name, inputs, self.outputs)

    def _from_unnamed(self, values: object) -> Arrays:
        required = [each for each in self.inputs if not each.is_optional]
        if len(required) != 1:
            names = ", ".join(repr(each.name) for each in self.inputs)
            raise DataError(f"The signature {self.name!r} takes {names or 'no input'}. Name each.")
        return self.from_named({required[0].name: values}, _from_column)


def _entry(given: Mapping[str, T], wanted: Input) -> T | None:
    for name in (wanted.name, wanted.feature):
        if name in given:
            return given[name]
    if wanted.is_optional:
        return None
    names = [name[:50] for name in itertools.islice(given, 20)]
    raise DataError(
        f"The request lacks the input {wanted.name!r}, and has {names}. Give every input. "
        "A table's missing cell is NaN, empty text, or JSON's null."
    )


def _from_column(wanted: Input, values: object) -> np.ndarray:
    if not (isinstance(values, list) and values):
        raise DataError(f"The input {wanted.name!r} must be a list with an entry for each row.")
    limits.check_count("rows", len(values), limits.MOST_ROWS)
    return wanted.from_json(values)


def _rows(inputs: Arrays) -> int:
    return len(next(iter(inputs.values()), ()))


def _are_close(one: Arrays, other: Arrays) -> bool:
    """Whether two answers differ by no more than rounding."""
    for name, values in one.items():
        if values.dtype.kind == "f" and values.shape == other[name].shape:
            scale = np.abs(values[np.isfinite(values)]).max(initial=1)
            if not np.allclose(values, other[name], 0, _ROUNDING * scale, equal_nan=True):
                return False
        elif not np.array_equal(values, other[name]):
            return False
    return True
