"""Reads the files of WarmStart.vectors, which give keyed tables their first rows."""

import logging
import tempfile
from collections.abc import Mapping

import numpy as np

from trainer.base import mixing
from trainer.checkpoints.bundle import Slice
from trainer.errors import ConfigError, DataError, suggestion
from trainer.features.encoding import MISSING_KEY
from trainer.model import Blocks
from trainer.schema import KeyForm
from trainer.sources import files as data_files
from trainer.tracing.inventory import Inventory

_log = logging.getLogger(__name__)
_COMPARED_ROWS = 1 << 14


def read_vectors(
    paths: Mapping[str, str], inventory: Inventory, blocks: Blocks
) -> dict[str, "GivenVectors"]:
    """Opens the file for each table. `blocks` are those of a built-in model."""
    widths = {spec.name: spec.shape[1] for spec in inventory.specs if spec.keying}
    given = {}
    for name, path in paths.items():
        if name not in widths:
            raise ConfigError(
                f"WarmStart.vectors names {name!r}, but the model's keyed tables are "
                f"{list(widths)}." + suggestion(name, widths)
            )
        has_bias = any(block.ends_in_bias for block in blocks.get(name, ()))
        given[name] = GivenVectors(path, inventory.key_forms[name], widths[name], has_bias)
        count = given[name].count_keys(name)
        _log.info("Warm start of %s: %s vectors from %s.", name, f"{count:,}", path)
    return given


class GivenVectors:
    """The columns `key` and `vector` of a table, as a keyed table's rows. They wait on the disk.

    A row with no key or no vector is left out. If the table `has_bias`, that entry may be too.
    """

    def __init__(self, path: str, form: KeyForm, width: int, has_bias: bool) -> None:
        # Imported on use, because only tasks that read a table should pay for Arrow's memory.
        from trainer.sources.tables.keys import keys_of, read_columns, vectors_of

        files = data_files.find(data_files.patterns("WarmStart.vectors", path))
        keys = [np.empty(0, np.int64)]
        with tempfile.TemporaryFile() as spool:
            for block, (key_cells, vector_cells) in read_columns(files, ["key", "vector"]):
                own = keys_of(block, key_cells, form)
                vectors, is_given = vectors_of(block, vector_cells, width, has_bias)
                is_given &= own != MISSING_KEY
                keys.append(own[is_given])
                spool.write(vectors[is_given].tobytes())
            spool.flush()
            mixed = mixing.mix(np.concatenate(keys))
            if not len(mixed):
                raise DataError(f"{path} has no row with a key and a vector. Give it some.")
            self._vectors = np.memmap(spool, np.float32, "r", shape=(len(mixed), width))
        self._mixed, self._rows, places = np.unique(mixed, return_index=True, return_inverse=True)
        for start in range(0, len(mixed), _COMPARED_ROWS):
            rows = slice(start, start + _COMPARED_ROWS)
            if not np.array_equal(self._vectors[rows], self._vectors[self._rows[places[rows]]]):
                raise DataError(f"{path} gives some key two different vectors. Keep one of them.")

    def count_keys(self, name: str) -> int:
        return len(self._mixed)

    def read_keys(self, name: str, rows: range) -> np.ndarray:
        return mixing.unmix(self._mixed[rows.start : rows.stop])

    def read(self, wanted: Slice) -> np.ndarray:
        return np.asarray(self._vectors[self._rows[wanted.rows.start : wanted.rows.stop]])
