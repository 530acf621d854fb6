"""The Source interface."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from trainer.schema import Schema

Labels: TypeAlias = np.ndarray | Mapping[str, np.ndarray] | None
Rows: TypeAlias = (
    tuple[dict[str, np.ndarray], Labels] | tuple[dict[str, np.ndarray], Labels, np.ndarray | None]
)


@dataclasses.dataclass(frozen=True)
class Locality:
    """Asks for an order that reads whole blocks of consecutive rows.

    Each epoch visits the blocks in a new order, `window_blocks` at a time, and shuffles rows
    within that window. With `shuffle` off, rows come in the source's own order.
    """

    block_rows: int = 1
    window_blocks: int = 1
    shuffle: bool = True


class ColumnCodes(NamedTuple):
    """A column's distinct `values` as text, and each row's index among them, or -1 for none."""

    codes: np.ndarray
    values: list[str]


class SourceLike(Protocol):
    """A source need not derive from Source."""

    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, /) -> Rows: ...


class Source:
    """Rows addressed by position. The trainer shuffles, shards, batches and resumes.

    A constructor only records settings: files are opened later, on the tasks that need them.
    `read` is called from a background thread, one call at a time.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, indices: np.ndarray) -> Rows:
        """The rows at `indices`, in that order: features, labels and, if it has them, weights.

        Features are a dict of arrays. Labels are an array, a dict of arrays, or None.
        """
        raise NotImplementedError

    def infer_schema(self) -> Schema | None:
        """Scans the training data, once a run. None leaves the schema to the first rows."""
        return None

    def use_schema(self, schema: Schema) -> None:
        """Adopts the run's schema. Every task that reads calls this before `len` and `read`."""

    def read_locality(self) -> Locality | None:
        """None allows any order. The answer depends only on the data and the settings."""
        return None


def as_rows(
    features: dict[str, np.ndarray],
    labels: Mapping[str | None, np.ndarray],
    weights: np.ndarray | None,
) -> Rows:
    """What `read` returns, from labels that are keyed as `Schema.all_labels` is."""
    given = labels[None] if None in labels else {str(n): v for n, v in labels.items()} or None
    return (features, given) if weights is None else (features, given, weights)
