"""The UCI handwritten digits: 1,797 images of 8 by 8 pixels, carried in this package.

E. Alpaydin and C. Kaynak (1998), Optical Recognition of Handwritten Digits, UCI Machine Learning
Repository, https://doi.org/10.24432/C50P49. CC BY 4.0. The file is scikit-learn's copy.
"""

import functools
import pathlib

import numpy as np

from trainer.base import checks
from trainer.schema import Feature, Schema
from trainer.sources.base import Rows, Source

_FILE = pathlib.Path(__file__).with_name("digits.csv.gz")
_DARKEST = 16


class DigitsSource(Source):
    """The digits, as `pixels`: 64 floats from 0 to 1. The "eval" split is every fifth row."""

    def __init__(self, split: str = "train") -> None:
        self._split = checks.choice("DigitsSource.split", split, ("train", "eval", "all"))

    def __len__(self) -> int:
        return len(self._table)

    def read(self, indices: np.ndarray) -> Rows:
        rows = self._table[indices]
        return {"pixels": rows[:, :-1] / _DARKEST}, rows[:, -1].astype(np.int64)

    def infer_schema(self) -> Schema:
        return Schema(
            features={"pixels": Feature(dtype="float32", shape=(64,))},
            label=Feature(dtype="int64"),
            classes=tuple("0123456789"),
        )

    @functools.cached_property
    def _table(self) -> np.ndarray:
        table = np.loadtxt(_FILE, np.float32, delimiter=",")
        held_out = np.arange(len(table)) % 5 == 4
        return {"train": table[~held_out], "eval": table[held_out], "all": table}[self._split]
