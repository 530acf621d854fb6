"""A task that is killed while it loads never writes a heartbeat."""

import pytest

import trainer
from trainer.cluster.restarts import LAUNCH_ID_VARIABLE, MAX_RESTARTS_VARIABLE
from trainer.run import starts
from trainer.run.directory import RunDir


def test_only_starts_that_never_ended_count_and_only_within_one_launch(tmp_path):
    def start(launch="a"):
        environ = {MAX_RESTARTS_VARIABLE: "1", LAUNCH_ID_VARIABLE: launch}
        return starts.counted(RunDir(str(tmp_path)), "worker-0", environ)

    for _ in range(9):
        with start():
            pass
    killed = [start(launch) for launch in "bbbaaa"]
    for each in killed:
        each.__enter__()
    with pytest.raises(trainer.TrainerError, match="worker-0"), start():
        pass
