"""The manifests that each release printed, and the config.gin files that it stored, still work.

make_samples.py wrote the archives. Each manifest is for 2 workers, a ps and an evaluator.
"""

import dataclasses
import itertools
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.release.archives import unpack
from tests.release.make_samples import CONFIGS, FORMATS
from tests.support.marks import slow_but
from trainer.cli import flags
from trainer.cluster import discovery, restarts
from trainer.cluster.topology import Topology

RELEASES = ["e777eee", "1449dd9"]
MANIFESTS = list(itertools.product(RELEASES, FORMATS))
STORED = [("e777eee", "digits"), ("e777eee", "tabular"), *(("1449dd9", each) for each in CONFIGS)]
TASKS = [("worker", 0), ("worker", 1), ("ps", 0), ("evaluator", 0)]
MOUNTED_CONFIG = "--gin_file=/etc/trainer/config.gin"


@dataclasses.dataclass
class Start:
    """What a platform gives a task: `python -m module *arguments`, and any mounted `config`."""

    module: str
    arguments: list
    variables: dict
    config: str = ""


def pod_start(template, documents, variables):
    (container,) = template["spec"]["containers"]
    # A value that comes from a field of the pod is its count of failures.
    variables |= {each["name"]: each.get("value", "0") for each in container["env"]}
    index = variables.pop("JOB_COMPLETION_INDEX", "")
    arguments = [each.replace("$(JOB_COMPLETION_INDEX)", index) for each in container["args"]]
    config = next(each["data"]["config.gin"] for each in documents if "data" in each)
    return Start(container["command"][2], arguments, variables, config)


def kubernetes(text, job, index):
    documents = list(yaml.safe_load_all(text))
    spec = next(d["spec"] for d in documents if d["metadata"]["name"] == f"trainer-{job}")
    return pod_start(spec["template"], documents, {"JOB_COMPLETION_INDEX": str(index)})


def tfjob(text, job, index):
    documents = list(yaml.safe_load_all(text))
    specs = next(d["spec"]["tfReplicaSpecs"] for d in documents if d["kind"] == "TFJob")
    roles = {role.lower(): spec for role, spec in specs.items()}
    cluster = {r: [f"{r}-{i}:2222" for i in range(roles[r]["replicas"])] for r in ("worker", "ps")}
    told = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
    return pod_start(roles[job]["template"], documents, {"TF_CONFIG": told})


def compose(text, job, index):
    project = yaml.safe_load(text)
    service, config = project["services"][f"{job}-{index}"], project["configs"]["gin"]["content"]
    return Start(service["entrypoint"][2], service["command"], service["environment"], config)


def slurm(text, job, index):
    words = shlex.split(text[text.index("\nsrun") :].replace("\\\n", ""))
    module, *arguments = words[words.index("-m") + 1 :]
    count = re.search(r"--ntasks=(\d+)", text)[1]
    variables = dict(re.findall(r"(?m)^export (\w+)=(.*)$", text)) | {
        "SLURM_STEP_NUM_TASKS": count,
        "SLURM_STEP_TASKS_PER_NODE": count,
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_PROCID": str(TASKS.index((job, index))),
    }
    return Start(module, arguments, variables)


def starts(shell, release, platform):
    unpack(shell, f"samples/{release}")
    text = (shell.folder / f"{platform}.txt").read_text()
    read = {each.__name__: each for each in (kubernetes, tfjob, compose, slurm)}[platform]
    return [read(text, job, index) for job, index in TASKS]


@pytest.mark.parametrize(("release", "platform"), MANIFESTS)
def test_each_task_of_a_printed_manifest_finds_its_place(shell, release, platform):
    known = {
        "TF_CONFIG",
        *(v for m in (discovery, restarts) for v in vars(m).values() if isinstance(v, str)),
    }
    for start, expected in zip(starts(shell, release, platform), TASKS, strict=True):
        assert {name for name in start.variables if not name.startswith("SLURM_")} <= known
        flags.parse(start.arguments, "train", [flag.name for flag in flags.ONE_TASK])
        names = ("job", "task", "master_host", "worker_hosts", "ps_hosts")
        told = {flag.name: flag.value for flag in flags.ONE_TASK if flag.name in names}
        topology = Topology(*discovery.discover(**told, environ=start.variables))
        assert dataclasses.astuple(topology.task) == expected
        assert (len(topology.workers), len(topology.ps)) == (2, 1)
    command = [sys.executable, "-m", start.module, "--help"]
    helped = subprocess.check_output(command, env=os.environ | start.variables, timeout=60)
    assert b"--train_dir" in helped


@pytest.mark.parametrize(
    ("release", "platform"), slow_but([(each, "kubernetes") for each in RELEASES], MANIFESTS)
)
def test_the_job_in_a_printed_manifest_trains(shell, release, platform):
    """In one process, since the manifest's hosts exist only on its platform."""
    master = starts(shell, release, platform)[0]
    (shell.folder / "mounted.gin").write_text(master.config)
    arguments = [each for each in master.arguments if "_hosts=" not in each]
    arguments = ["--gin_file=mounted.gin" if a == MOUNTED_CONFIG else a for a in arguments]
    shell.run(*arguments, env={n: v for n, v in master.variables.items() if "TRAINER" in n})
    assert shell.result()["step"] == 3


@pytest.mark.parametrize(
    ("release", "config"),
    slow_but([("e777eee", "digits"), ("1449dd9", "digits"), ("1449dd9", "tabular")], STORED),
)
def test_a_stored_config_trains(shell, release, config):
    unpack(shell, f"samples/{release}")
    shell.run(f"--gin_file=stored_{config}.gin")
    assert shell.result()["step"] == 1
