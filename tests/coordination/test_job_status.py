"""A job obeys its own notices, and none that an earlier job left."""

import random

import pytest

from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination.heartbeat import Beat
from trainer.coordination.job_status import JobStatus
from trainer.errors import ConfigError, TrainerError
from trainer.hooks import EarlyStopping
from trainer.run.directory import RunDir
from trainer.run.ending import Ending
from trainer.run.settings import Invocation

CLUSTER = {"worker": ["localhost:1", "localhost:2", "localhost:3"]}
HOOK = EarlyStopping()


def task(folder, index=0, *, launch="", epochs=1, previous=None, **invocation):
    topology, environ = Topology(CLUSTER, TaskSpec("worker", index)), {"TRAINER_LAUNCH_ID": launch}
    started = Invocation(environ=environ, **invocation)
    ending = Ending({"epochs": epochs, "max_steps": None}, [HOOK])
    return JobStatus(topology, ending, RunDir(str(folder)), started, previous)


@pytest.mark.parametrize("has_launch_ids", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_each_job_hears_its_own_first_failure_and_no_other(tmp_path, seed, has_launch_ids):
    choose = random.Random(seed)
    for job in range(6):
        tasks = [task(tmp_path, i, launch=f"job {job}" * has_launch_ids) for i in range(3)]
        for each in tasks:
            each.check_failure()
        if choose.random() < 0.3:
            tasks[0].forget_old_failure()
        failing = [(index, choose.choice([1, 2])) for index in choose.sample(range(3), job % 3)]
        for index, code in failing:
            tasks[index].fail(code, f"job {job}")
        tasks[0].forget_old_failure()
        for each in tasks if failing else ():
            with pytest.raises(
                TrainerError, match=f"^worker-{failing[0][0]} failed: job {job}$"
            ) as e:
                each.check_failure()
            assert (e.type is ConfigError) == (failing[0][1] == 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_finish_and_the_first_stop_hold_only_for_the_ending_that_they_had(tmp_path, seed):
    choose, finished, stopped = random.Random(seed), (None, None), (None, None)
    for step in range(1, 30):
        epochs = choose.randint(1, 3)
        job_status = task(tmp_path, choose.randrange(3), epochs=epochs)
        assert job_status.finished_step() == (finished[1] if finished[0] == epochs else None)
        assert job_status.stop_step() == (stopped[1] if stopped[0] == epochs else None)
        if choose.random() < 0.5:
            job_status.finish(step)
            finished = (epochs, step)
        else:
            job_status.request_stop(HOOK, step)
            stopped = stopped if stopped[0] == epochs else (epochs, step)


@pytest.mark.parametrize(
    ("first", "again", "code", "starts_over"),
    [
        ({}, {}, None, False),
        ({}, {}, 143, False),
        ({}, {}, 0, True),
        ({}, {}, 130, True),
        ({}, {"config_digest": "edited"}, None, True),
        ({"launch": "a"}, {"launch": "a"}, 0, False),
        ({"launch": "a"}, {"launch": "b"}, None, True),
    ],
)
def test_a_restart_never_starts_over_again(tmp_path, first, again, code, starts_over):
    earlier = task(tmp_path, start_new_model=True, **first)
    assert earlier.starts_over
    earlier.record_start_over()
    earlier.finish(9)
    later = task(tmp_path, start_new_model=True, previous=Beat(task="worker-0", code=code), **again)
    assert (later.starts_over, later.finished_step()) == (starts_over, None if starts_over else 9)
