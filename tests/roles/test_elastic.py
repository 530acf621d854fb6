"""Workers that come and go while a job runs, judged by the weights."""

import json
import signal

import pytest

from tests.support import harness, jobs, launching, netns

pytestmark = pytest.mark.slow
ENDLESS = {"epochs": 10**5, "Rows__secs": 0.001, "peer_timeout_secs": 5}


def wait_until_trains(shell, task):
    def trains():
        beat = shell.beat(task)
        opened = shell.beat("worker-0").get("opened")
        return opened and beat.get("code") is None and beat.get("trained") == opened

    harness.wait_until(trains, explain=shell.logs)


def members(shell):
    generation = harness.read_json(shell.train_dir / "state/generation.json")
    return [task for task in generation.get("members", ()) if task.startswith("worker")]


def generation_id(shell):
    return harness.read_json(shell.train_dir / "state/generation.json")["id"]


def check_each_row_once_an_epoch(shell, master, *others):
    master.send(signal.SIGTERM)
    master.wait(143)
    for other in others:
        other.kill()
    epochs = int(jobs.weights(shell.train_dir)["trainer/position"][0]) // 256 + 2
    shell.run(*jobs.flags(epochs=epochs))
    assert set(jobs.times_seen(shell.train_dir)) == {epochs}


def test_by_hand_an_async_worker_joins_and_leaves_and_wrong_ones_harm_nobody(shell):
    master, late, ps, other = shell.addresses(4)
    flags = jobs.flags(**ENDLESS)
    first = [shell.start(*own, *flags) for own in harness.cluster_flags([master], [ps]).values()]
    shell.wait_for_step(5)
    generation, larger = generation_id(shell), harness.cluster_flags([master, late], [ps])
    misfit = harness.cluster_flags([master, late], [ps, other])
    assert "has 2 ps tasks" in shell.refused(*misfit["worker-1"], *flags)
    assert "is not in the running job" in shell.refused(*misfit["ps-1"], *flags)
    assert "differ" in shell.refused(*larger["worker-1"], *flags, "--gin.Trainer.batch_size=8")
    worker = shell.start(*larger["worker-1"], *flags)
    wait_until_trains(shell, "worker-1")
    worker.send(signal.SIGTERM)
    worker.wait(143)
    shell.wait_for_step(shell.beat("worker-1")["step"] + 50)
    assert generation_id(shell) == generation
    check_each_row_once_an_epoch(shell, *first)


def test_tasks_that_each_know_only_themselves_and_the_ps_train_together(shell):
    *workers, ps = shell.addresses(3)
    views = [({"worker": {}, "ps": [ps]}, "ps", 0)]
    views += [({"worker": {n: own}, "ps": [ps]}, "worker", n) for n, own in enumerate(workers)]
    tasks = []
    for cluster, job, index in views:
        config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        tasks.append(shell.start(*jobs.flags(**ENDLESS), env={"TF_CONFIG": config}))
    wait_until_trains(shell, "worker-1")
    check_each_row_once_an_epoch(shell, tasks[1], *tasks)


@pytest.mark.parametrize("mode", ["sync", "hybrid", "allreduce"])
def test_with_min_workers_a_job_goes_on_without_one_and_takes_it_back(shell, mode):
    flags = jobs.flags(**ENDLESS, mode=mode, min_workers=2)
    tasks = shell.cluster(3, int(mode != "allreduce"))
    running = {name: shell.start(*own, *flags) for name, own in tasks.items()}

    def has_members(count):
        for name, command in running.items():
            if command.code == 200:
                running[name] = shell.start(*tasks[name], *flags)
        is_open = len(members(shell)) == count
        return is_open and shell.beat("worker-0")["trained"] == generation_id(shell)

    harness.wait_until(lambda: has_members(3), explain=shell.logs)
    running.pop("worker-1").kill()
    harness.wait_until(lambda: has_members(2), explain=shell.logs)
    assert members(shell) == ["worker-0", "worker-2"]
    running["worker-1"] = shell.start(*tasks["worker-1"], *flags)
    harness.wait_until(lambda: has_members(3), explain=shell.logs)
    running["worker-0"].send(signal.SIGTERM)
    running["worker-0"].wait(143)
    for command in running.values():
        command.kill()
    step = int(jobs.weights(shell.train_dir)["global_step"])
    jobs.train(shell.folder / "alone", max_steps=step)
    jobs.assert_same_weights(*map(jobs.weights, (shell.train_dir, shell.folder / "alone")), 1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"mode": "async"}, {"mode": "sync", "min_workers": 2}, {"mode": "allreduce"}],
    ids=str,
)
def test_scale_resizes_a_launch(shell, settings):
    job = shell.start("launch", "--workers=2", *jobs.flags(**ENDLESS, **settings))
    wait_until_trains(shell, "worker-1")
    shell.run("scale", "--workers=3")
    wait_until_trains(shell, "worker-2")
    pid = shell.pids()["worker-2"]
    if settings["mode"] != "async":
        remedy = "at least" if "min_workers" in settings else "launch it again"
        assert remedy in shell.refused("scale", "--workers=1")
    shell.run("scale", "--workers=2")
    harness.wait_until(lambda: "worker-2" not in shell.pids(), explain=shell.logs)
    assert not harness.is_alive(pid)
    shell.wait_for_step((shell.beat("worker-0")["step"] or 0) + 50)
    check_each_row_once_an_epoch(shell, job)
    assert "No `launch` is running" in shell.refused("scale", "--workers=4")


def test_a_new_workers_host_is_admitted_once_it_has_announced_itself(shell):
    launching.need_hosts()
    network = shell.enter_context(netns.Network(["worker-0", "worker-3", "ps-0"]))
    flags = [*jobs.flags(**ENDLESS), "--worker_hosts=worker-0:2222", "--ps_hosts=ps-0:2222"]

    def start(job, index):
        host, pattern = (
            network.name(f"{job}-{index}"),
            {"TRAINER_WORKER_ADDRESS": "worker-{task}:2222"},
        )
        return shell.start(f"--job={job}", f"--task={index}", *flags, host=host, env=pattern)

    tasks = [start("worker", 0), start("ps", 0)]
    shell.wait_for_step(5)
    assert not network.connects("worker-3", "ps-0", 2222)
    tasks.append(start("worker", 3))
    wait_until_trains(shell, "worker-3")
    check_each_row_once_an_epoch(shell, *tasks)
