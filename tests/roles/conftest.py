import types

import pytest

import trainer
from tests.support import jobs


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """A job's `flags`, and the `weights` that it gives in one unbroken process.

    The last batch of each epoch has one row, so some workers of a cluster have none.
    """
    folder, goal = tmp_path_factory.mktemp("run"), {"batch_size": 7, "max_steps": 20}
    optimizer = trainer.Momentum(0.01, clip_norm=2)
    jobs.train(folder, train_data=jobs.Rows(50), optimizer=optimizer, **goal)
    flags = jobs.flags(**goal, Rows__count=50, optimizer="@Momentum()", Momentum__clip_norm=2)
    return types.SimpleNamespace(flags=flags, weights=jobs.weights(folder))
