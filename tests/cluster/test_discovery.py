"""A task finds its cluster in flags, in TF_CONFIG as platforms write it, or in Slurm."""

import json

import pytest

from trainer.cluster.discovery import discover
from trainer.cluster.topology import TaskSpec, Topology
from trainer.errors import ConfigError


def find(environ=None, **flags):
    unset = dict.fromkeys(["job", "task", "master_host", "worker_hosts", "ps_hosts"])
    return discover(**unset | flags, environ=environ or {})


def tf_config(cluster, job, index, **extra):
    task = {"type": job, "index": index, **extra.pop("task", {})}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task, **extra})}


def slurm(rank, nodes="n[01-02,07]", counts="2(x2),1", tasks=5, **extra):
    return {
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_TASKS_PER_NODE": counts,
        "TRAINER_SLURM_PORT": "3000",
        **extra,
    }


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"TF_CONFIG": ""},
        {"TF_CONFIG": "{}"},
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        slurm(0, nodes="n1", counts="1", tasks=1),
    ],
)
def test_without_a_cluster_one_process_runs_the_job(environ):
    assert find(environ) == (None, TaskSpec("worker", 0))


def test_flags_come_before_tf_config_and_tf_config_before_slurm():
    environ = slurm(3) | tf_config({"worker": ["a:1", "b:1"]}, "worker", 1)
    assert find(environ) == ({"worker": ["a:1", "b:1"]}, TaskSpec("worker", 1))
    assert find(environ, task=0)[1] == TaskSpec("worker", 0)
    assert find(environ, job="evaluator")[1] == TaskSpec("evaluator", 0)
    assert find(environ, master_host="m:1", worker_hosts="c:1, d:1,", ps_hosts="") == (
        {"master": ["m:1"], "worker": ["c:1", "d:1"]},
        TaskSpec("worker", 1),
    )


def test_complete_flags_do_not_read_tf_config():
    found = find({"TF_CONFIG": "{"}, job="worker", task=0, worker_hosts="a:1")
    assert found == ({"worker": ["a:1"]}, TaskSpec("worker", 0))


def test_tfjob_lists_the_evaluator_in_the_cluster():
    cluster = {job: [f"j-{job}-0.ns.svc:2222"] for job in ("chief", "worker", "ps", "evaluator")}
    topology = Topology(*find(tf_config(cluster, "evaluator", 0, environment="cloud")))
    assert (topology.task, topology.master) == (TaskSpec("evaluator"), TaskSpec("chief"))


def test_tfjob_gives_a_dynamic_worker_a_sparse_map():
    cluster = {"worker": {"1": "j-worker-1:2222"}, "ps": ["j-ps-0:2222"], "chief": None}
    topology = Topology(*find(tf_config(cluster, "worker", 1)))
    assert topology.jobs() == {"worker": {1: "j-worker-1:2222"}, "ps": {0: "j-ps-0:2222"}}
    assert not topology.is_master


@pytest.mark.parametrize("master", ["chief", "master"])
@pytest.mark.parametrize("job", ["worker", "ps", "evaluator"])
def test_vertex_ai_adds_keys_and_leaves_the_evaluator_out(master, job):
    cluster = {master: ["pool0-0:2222"], "worker": ["pool1-0:2222"], "ps": ["pool2-0:2222"]}
    environ = tf_config(cluster, job, 0, task={"trial": "1", "cloud": "c"}, environment="cloud")
    environ["TF_CONFIG"] = environ["TF_CONFIG"][:-1] + ', "job": {"python_module": ""}}'
    topology = Topology(*find(environ))
    assert (topology.task, topology.master) == (TaskSpec(job), TaskSpec(master))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{'cluster': {}}", "not JSON"),
        ("[1]", "value is"),
        ('{"cluster": ["a:1"]}', "cluster is"),
        ('{"cluster": {"worker": "a:1"}}', "cluster.worker is"),
        ('{"cluster": {"worker": [2222]}}', "cluster.worker is"),
        ('{"task": "worker"}', "task is"),
        ('{"task": {"type": 3}}', "task.type is"),
        ('{"task": {"type": "wroker"}}', "Did you mean 'worker'"),
        ('{"task": {"type": "worker", "index": true}}', "task.index is"),
        ('{"task": {"type": "worker", "index": 0.5}}', "task.index is"),
        ('{"task": {"type": "worker", "index": -1}}', "index is -1"),
    ],
)
def test_a_malformed_tf_config_is_refused(text, cause):
    with pytest.raises(ConfigError, match=cause):
        find({"TF_CONFIG": text})


def test_slurm_tasks_agree_on_the_cluster_and_share_out_the_roles():
    roles = {"TRAINER_SLURM_PS": "2", "TRAINER_SLURM_EVALUATOR": "1"}
    clusters, tasks = zip(*(find(slurm(rank, **roles)) for rank in range(5)), strict=True)
    expected = {
        "worker": ["n01:3000", "n01:3001"],
        "ps": ["n02:3000", "n02:3001"],
        "evaluator": ["n07:3000"],
    }
    assert list(clusters) == [expected] * 5
    assert list(map(str, tasks)) == ["worker-0", "worker-1", "ps-0", "ps-1", "evaluator-0"]


def test_a_cyclic_slurm_task_takes_an_address_on_its_own_node():
    cluster, task = find(slurm(1, SLURM_NODEID="1", SLURM_LOCALID="0"))
    assert cluster["worker"][task.index] == "n02:3000"


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("a,b-1.lan", "a b-1.lan"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[099-100],gpu[2,4]", "n099 n100 gpu2 gpu4"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
    ],
)
def test_slurm_node_lists_expand(nodes, names):
    count = len(names.split())
    cluster, _ = find(slurm(0, nodes, f"1(x{count})", count))
    assert cluster == {"worker": [f"{name}:3000" for name in names.split()]}


def test_slurm_jobs_on_one_node_stay_on_loopback_and_take_different_ports():
    first, second = (
        find(slurm(0, "n1", "8", 8, TRAINER_SLURM_PORT="", SLURM_JOB_ID=job))[0]["worker"]
        for job in ("41", "42")
    )
    assert {address.split(":")[0] for address in first} == {"localhost"}
    assert len({*first, *second}) == 16


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        (slurm(0, nodes="n[1-"), "SLURM_STEP_NODELIST is"),
        (slurm(0, nodes=""), "SLURM_STEP_NODELIST is not set"),
        (slurm(0, counts="two"), "SLURM_STEP_TASKS_PER_NODE is"),
        (slurm(0, counts="2,2"), "5 tasks, but 4"),
        (slurm(5), "number 5"),
        (slurm(0, TRAINER_SLURM_PS="5"), "none of them to train"),
        (slurm(0, TRAINER_SLURM_PS="one"), "TRAINER_SLURM_PS is 'one'"),
    ],
)
def test_inconsistent_slurm_variables_are_refused(environ, cause):
    with pytest.raises(ConfigError, match=cause):
        find(environ)
