"""The Compose file, as `docker-compose config` resolves it."""

import json
import os
import subprocess

import pytest

from tests.support import launching, netns
from tests.support.harness import wait_until
from tests.support.launching import AWKWARD, ROOT, manifest
from trainer.config.text import ConfigText


@pytest.fixture(autouse=True)
def compose_is_installed():
    launching.need_programs("docker-compose")


def resolve(text, folder):
    done = subprocess.run(
        ["docker-compose", "--file=-", "config", "--format=json"],
        input=text,
        capture_output=True,
        text=True,
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": str(folder)},
        timeout=60,
    )
    assert (done.returncode, done.stderr) == (0, "")
    # The answer is itself a Compose file, in which every resolved $ is doubled again.
    return json.loads(done.stdout.replace("$$", "$"))


def project(folder, *flags):
    return resolve(manifest("--format=compose", "--workers=2", *flags), folder)


def test_the_example_publishes_only_tensorboard_and_only_on_loopback(tmp_path):
    services = resolve((ROOT / "launch/compose.yaml").read_text(), tmp_path)["services"]
    tensorboard = services.pop("tensorboard")
    assert [port["host_ip"] for port in tensorboard["ports"]] == ["127.0.0.1"]
    assert sorted(services) == ["evaluator-0", "ps-0", "worker-0", "worker-1"]
    for service in services.values():
        assert "ports" not in service
        assert not service["networks"].keys() & tensorboard["networks"].keys()


def test_servers_only_read_the_run_and_are_published_on_loopback(tmp_path):
    for count, published in ((1, ["8501", "8500"]), (3, [None, None])):
        services = project(tmp_path, f"--serve={count}", f"--items={AWKWARD}")["services"]
        server = services["serve"]
        assert server["scale"] == count and f"--items={AWKWARD}" in server["command"]
        assert [(p["host_ip"], p.get("published")) for p in server["ports"]] == [
            ("127.0.0.1", port) for port in published
        ]
        assert all(volume["read_only"] for volume in server["volumes"])
        assert not server["networks"].keys() & services["worker-0"]["networks"].keys()


def test_awkward_text_and_resources_reach_the_service(tmp_path):
    binding = f"NOTE = {AWKWARD!r}"
    resolved = project(
        tmp_path,
        f"--train_dir=/runs/{AWKWARD}",
        f"--gin_bindings={binding}",
        f"--volume=./{AWKWARD}:/data:ro",
        "--resources=worker:cpu=1.5,memory=2Gi,gpu=1",
    )
    worker = resolved["services"]["worker-1"]
    assert f"--train_dir=/runs/{AWKWARD}" in worker["command"]
    assert resolved["configs"]["gin"]["content"] == ConfigText([], [binding]).text
    mounts = {mount["target"]: mount for mount in worker["volumes"]}
    assert mounts["/data"]["source"] == str(tmp_path / AWKWARD)
    assert mounts["/data"]["read_only"] and f"/runs/{AWKWARD}" in mounts
    assert (worker["cpus"], int(worker["mem_limit"])) == (1.5, 2**31)
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["count"] == 1
    assert "deploy" not in resolved["services"]["ps-0"]


def test_every_task_runs_an_estimator_program_with_its_own_arguments(tmp_path):
    program = ["my.py", "--workers=9", AWKWARD]
    services = project(tmp_path, "--ps=1", "--train_dir=/runs/a", "--estimator", *program)[
        "services"
    ]
    assert services.keys() == {"worker-0", "worker-1", "ps-0"}
    for service in services.values():
        assert "estimator" in service["command"] and service["command"][-3:] == program


@pytest.mark.slow
def test_the_services_train_on_separate_hosts_and_survive_the_loss_of_one(tmp_path):
    launching.need_hosts()
    job = launching.HeldJob(tmp_path)
    mounted = str(tmp_path / "it's a $RUN")
    resolved = project(tmp_path, f"--train_dir={mounted}", *job.flags)
    containers = {
        name: launching.Container(
            service["hostname"],
            service["entrypoint"] + service["command"],
            service["environment"],
            {c["target"]: resolved["configs"][c["source"]]["content"] for c in service["configs"]},
            {
                v["target"]: tmp_path / v["source"]
                for v in service["volumes"]
                if v["target"] == mounted
            },
        )
        for name, service in resolved["services"].items()
    }
    run = containers["worker-0"].mounts[mounted]
    with netns.Network(containers) as network, launching.Engine(network, tmp_path) as engine:
        processes = {name: engine.start(container) for name, container in containers.items()}
        wait_until(lambda: job.is_under_way(run), 240, engine.logs)
        network.cut("worker-0")
        launching.kill(processes["worker-0"])
        job.release()
        processes["worker-0"] = engine.start(containers["worker-0"])
        network.heal("worker-0")
        wait_until(lambda: None not in [p.poll() for p in processes.values()], 240, engine.logs)
        assert [process.returncode for process in processes.values()] == [0] * 3, engine.logs()
        assert all(network.traffic(host)[0] > 10**4 for host in containers)
    job.assert_trained(run)
