"""A peer counts as alive only while its heartbeat changes, on this task's own clock."""

import random
import socket
import time
import types

import pytest

from tests.support import harness
from trainer.cluster.topology import TaskSpec, Topology
from trainer.coordination import peers
from trainer.coordination.heartbeat import Beat
from trainer.errors import ConfigError
from trainer.launchers.children import reserve_port
from trainer.run.directory import RunDir, StateFolder

PS, PATIENCE = TaskSpec("ps"), 5


@pytest.fixture
def clock(monkeypatch):
    fake = types.SimpleNamespace(now=1.0)
    monkeypatch.setattr(peers, "time", types.SimpleNamespace(monotonic=lambda: fake.now))
    return fake


def follow(folder, address, probed):
    topology = Topology({"worker": ["localhost:1"], "ps": [address]}, TaskSpec("worker"))
    return peers.Peers(topology, RunDir(str(folder)), PATIENCE, [PS] * probed, [PS])


def write(folder, **fields):
    beat = vars(Beat(task="ps-0", **fields))
    RunDir(str(folder)).entry(StateFolder.TASKS, PS).write(beat, durable=False)


@pytest.mark.parametrize("seed", range(30))
def test_life_is_a_recent_change_in_this_jobs_heartbeat(tmp_path, clock, seed):
    choose, watcher = random.Random(seed), follow(tmp_path, "localhost:2", probed=False)
    latest, heard = None, None
    for _ in range(60):
        clock.now += choose.choice([0.1, 1, 3])
        event = choose.choice(["beat", "beat", "nothing", "nothing", "exit", "another job's"])
        # The peer's clock says nothing at all.
        fields = {"time": choose.uniform(0, 2e9), "incarnation": choose.choice("aaab")}
        if event == "another job's":
            write(tmp_path, cluster="localhost:3", **fields)
        elif event != "nothing":
            write(tmp_path, cluster="localhost:2", code=137 if event == "exit" else None, **fields)
            # The first that is seen may be left from an earlier job.
            heard = latest and clock.now
            latest = (event, fields["incarnation"])
        watcher.refresh()
        alive = bool(heard and latest[0] == "beat" and clock.now - heard <= PATIENCE)
        assert (watcher.problem(PS) is None, watcher.beat(PS) is not None) == (alive, alive)
        assert (watcher.missing({"ps-0": "a"}, [PS]) is None) == (alive and latest[1] == "a")


def test_a_closed_port_shows_a_death_before_silence_does(tmp_path, clock):
    with reserve_port() as holder:
        port = holder.getsockname()[1]
        watcher = follow(tmp_path, f"localhost:{port}", probed=True)

        def problem():
            write(tmp_path, cluster=f"localhost:{port}", serving=True, time=time.time())
            watcher.refresh()
            return watcher.problem(PS)

        with socket.create_server(("127.0.0.1", port)):
            harness.wait_until(lambda: problem() is None)
        harness.wait_until(lambda: problem() == "refuses connections")
        watcher.close()


def test_a_peer_that_answers_and_writes_nothing_has_another_folder(tmp_path, clock):
    with socket.create_server(("127.0.0.1", 0)) as server:
        watcher = follow(tmp_path, f"localhost:{server.getsockname()[1]}", probed=True)
        harness.wait_until(lambda: watcher.problem(PS) == "has not started")
        watcher.check_shared()
        clock.now += PATIENCE + 1
        with pytest.raises(ConfigError, match="must be shared"):
            watcher.check_shared()
        watcher.close()
