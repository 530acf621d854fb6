"""How the shards of a table share the writing of a checkpoint."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from trainer.checkpoints import bundle, contents, saving
from trainer.checkpoints.groups import GroupSnapshot, Rows
from trainer.errors import TrainerError
from trainer.variables.group import WEIGHTS

SHARDS, SHARD_ROWS = 3, 4
TABLE = bundle.TensorInfo("table", (SHARDS * SHARD_ROWS, 1), tf.float32)


class Shard:
    """Calls `wait` before it writes each piece."""

    row_bytes = saving._PIECE_BYTES // 2

    def __init__(self, number, wait):
        self.number, self.wait, self.is_finite = number, wait, True
        self.written = []

    def prepare(self, draft, weights, rows):
        def write():
            self.wait()
            self.written.append((weights, rows.tolist()))
            return self.is_finite, np.array([self.number, *rows])

        return write


class Table(GroupSnapshot):
    def __init__(self, wait):
        super().__init__([TABLE], [WEIGHTS], may_diverge=True)
        self.writers = [Shard(number, wait) for number in range(SHARDS)]

    def rows(self, shard, step, since):
        rows = np.arange(SHARD_ROWS)
        return [Rows(TABLE.name, rows, None if since is None else rows + shard * SHARD_ROWS)]


def write(folder, table, since):
    with tf.Graph().as_default(), bundle.draft(str(folder)) as draft:
        return saving.Snapshot([table], [], has_updates=False).write(draft, 7, since)


def test_all_shards_write_a_checkpoint_at_once_and_each_in_order(tmp_path):
    table = Table(threading.Barrier(SHARDS, timeout=30).wait)
    samples = write(tmp_path, table, None)
    pieces = [(weights.rows, rows) for shard in table.writers for weights, rows in shard.written]
    assert pieces == [(range(k, k + 2), [k % 4, k % 4 + 1]) for k in range(0, 12, 2)]
    assert samples["table"].tolist() == [0, 0, 1]


def test_all_shards_write_a_delta_at_once_into_pieces_of_their_own(tmp_path):
    table = Table(threading.Barrier(SHARDS, timeout=30).wait)
    assert write(tmp_path, table, 3) == {}
    names = [weights.tensor.name for shard in table.writers for weights, _ in shard.written]
    assert names == [contents.piece_values(number) for number in range(6)]


@pytest.mark.parametrize("since", [None, 3])
def test_one_shard_that_has_diverged_ends_the_writing_of_all(tmp_path, since):
    together, failed = threading.Barrier(SHARDS, timeout=30), []

    def outlast_the_failure():
        together.wait()
        failed[0].join(30)

    def note_thread():
        failed.append(threading.current_thread())
        together.wait()

    table = Table(outlast_the_failure)
    table.writers[2].wait, table.writers[2].is_finite = note_thread, False
    with pytest.raises(TrainerError, match="'table' is not finite at step 7"):
        write(tmp_path, table, since)
    assert [len(shard.written) for shard in table.writers] == [1, 1, 1]
    assert not list(tmp_path.iterdir())
