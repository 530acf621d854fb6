"""A run goes on from its deltas when a table has become dense, or a dense variable a table."""

import shutil

import pytest

import trainer
from tests.checkpoints.test_deltas import crash
from tests.support import jobs


def adam(is_lazy):
    optimizer = trainer.Adam()
    optimizer.lazy = is_lazy
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("was_lazy", [True, False])
def test_every_row_and_slot_is_restored(tmp_path, was_lazy):
    last = crash(tmp_path / "same", optimizer=adam(was_lazy), freeze="seen")[-1]
    shutil.copytree(tmp_path / "same", tmp_path / "changed")
    for folder, is_lazy in (("same", was_lazy), ("changed", not was_lazy)):
        jobs.train(tmp_path / folder, optimizer=adam(is_lazy), freeze="seen", max_steps=last)
    found = jobs.weights(tmp_path / "changed")
    assert found["global_step"] == last > 0 and found["table/Adam"].any()
    jobs.assert_same_weights(found, jobs.weights(tmp_path / "same"))
