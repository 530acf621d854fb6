"""`manifest` on the command line: its examples, its refusals, and what its formats share."""

import os
import subprocess
import sys

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.launching import ROOT, manifest, try_manifest
from trainer.cluster import restarts
from trainer.launchers import yaml_text
from trainer.sources.cache import directory

RUN = ["--workers=2", "--train_dir=runs/a"]


def pod_of(text):
    job = next(document for document in yaml.safe_load_all(text) if document["kind"] == "Job")
    return job["spec"]["template"]["spec"]


def variables_of(template):
    return {each["name"]: each["value"] for each in template["spec"]["containers"][0]["env"]}


def test_the_examples_are_what_manifest_prints(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT)}
    subprocess.run(["sh", ROOT / "launch/examples.sh", tmp_path], env=environment, check=True)
    printed = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert len(printed) == 4
    kept = {name: (ROOT / "launch" / name).read_text() for name in printed}
    assert kept == printed, "Run launch/examples.sh."


def test_a_users_gin_files_travel_in_the_manifest(tmp_path):
    (tmp_path / "base.gin").write_text("import only_in_the_image\nTrainer.seed = 41\n")
    (tmp_path / "job.gin").write_text("include 'base.gin'\nTrainer.epochs = 42\n")
    text = manifest(*RUN, "--gin_file=job.gin", "--gin.Trainer.max_steps=43", cwd=tmp_path)
    (config,) = (d["data"]["config.gin"] for d in yaml.safe_load_all(text) if "data" in d)
    parts = ["import only_in_the_image", "seed = 41", "epochs = 42", "max_steps = 43"]
    assert sorted(parts, key=config.index) == parts
    gin_flags = [a for a in pod_of(text)["containers"][0]["args"] if a.startswith("--gin")]
    assert gin_flags == ["--gin_file=/etc/trainer/config.gin"]


def test_only_the_role_that_asks_for_a_disk_requests_one():
    documents = yaml.safe_load_all(manifest(*RUN, "--resources=worker:disk=100Gi"))
    jobs = {d["metadata"]["name"]: d["spec"] for d in documents if d["kind"] == "Job"}
    disks = {
        name: job["template"]["spec"]["containers"][0]["resources"]["requests"].get(
            "ephemeral-storage"
        )
        for name, job in jobs.items()
    }
    assert {name: disk for name, disk in disks.items() if disk} == {"trainer-worker": "102400Mi"}


def test_a_pods_cache_stays_within_its_disk():
    documents = yaml.safe_load_all(manifest(*RUN, "--resources=worker:disk=100Gi"))
    worker, ps = (variables_of(d["spec"]["template"]) for d in documents if d["kind"] == "Job")
    assert 80 * 2**30 < float(worker[directory.LIMIT_VARIABLE]) * 1e9 < 95 * 2**30
    assert directory.LIMIT_VARIABLE not in ps


@pytest.mark.parametrize("platform", ["kubernetes", "tfjob"])
def test_a_task_restarts_in_its_pod_and_outwaits_the_longest_back_off(platform):
    specs = [
        d["spec"] for d in yaml.safe_load_all(manifest(*RUN, f"--format={platform}")) if "spec" in d
    ]
    roles = [each for spec in specs for each in spec.get("tfReplicaSpecs", {"": spec}).values()]
    templates = [role["template"] for role in roles if "template" in role]
    assert len(templates) == 2
    for template in templates:
        assert template["spec"]["containers"][0]["command"][-1] == "trainer.launchers.keeper"
        assert restarts.replacement_secs(variables_of(template)) > 10 * 60


@pytest.mark.parametrize(
    ("platform", "commands"), [("kubernetes", 2), ("tfjob", 2), ("compose", 3), ("slurm", 1)]
)
def test_every_task_is_given_the_allowed_hosts(platform, commands):
    flags = [f"--format={platform}", "--allow_hosts=10.1.0.0/16", "--allow_hosts=fd00::1"]
    assert manifest(*RUN, *flags).count("--allow_hosts=10.1.0.0/16,fd00::1/128") == commands


def test_starting_over_gives_all_roles_one_launch_id_that_is_new_each_time():
    def ids(*flags):
        services = yaml.safe_load(manifest("--format=compose", *RUN, *flags))["services"]
        return {service["environment"].get("TRAINER_LAUNCH_ID") for service in services.values()}

    (first,), (second,) = ids("--start_new_model"), ids("--start_new_model")
    assert first and second and first != second
    assert ids() == {None}


@pytest.mark.parametrize(
    ("flags", "mounts"),
    [
        ([], [("trainer-runs", "/work/runs/a", "runs/a")]),
        (["--train_dir=/mnt/x/"], [("trainer-runs", "/mnt/x", "mnt/x")]),
        (["--train_dir=/mnt/x", "--volume=mine:/mnt"], [("mine", "/mnt", None)]),
        (
            ["--train_dir=/mnt2", "--volume=mine:/mnt"],
            [("mine", "/mnt", None), ("trainer-runs", "/mnt2", "mnt2")],
        ),
        (["--train_dir=file:///elsewhere"], []),
    ],
)
def test_train_dir_is_on_a_shared_volume_unless_it_is_a_url(flags, mounts):
    pod = pod_of(manifest(*RUN, *flags))
    claims = {v["name"]: v.get("persistentVolumeClaim") for v in pod["volumes"]}
    assert mounts == [
        (claims[mount["name"]]["claimName"], mount["mountPath"], mount.get("subPath"))
        for mount in pod["containers"][0]["volumeMounts"]
        if claims[mount["name"]]
    ]


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        (["--format=helm"], "kubernetes|tfjob|compose|slurm"),
        (["--name=My_Job"], "lower-case letters, digits and hyphens"),
        (["--name=job\n"], "lower-case letters, digits and hyphens"),
        (["--format=tfjob", f"--name={'a' * 51}"], "at most 50"),
        (["--format=compose", "--name=a $b"], "Compose takes"),
        (["--format=slurm", "--name=a\n#SBATCH -N9"], "#SBATCH lines"),
        (["--format=slurm", "--tensorboard"], "login node"),
        (["--image=a b"], "registry/repository:tag"),
        (["--resources=wroker:cpu=1"], "Did you mean 'worker'"),
        (["--resources=worker:gpus=1"], "Did you mean 'gpu'"),
        (["--resources=worker:memory=8"], "with its unit"),
        (["--resources=evaluator:cpu=1"], "Add --evaluator"),
        (["--resources=ps:gpu=1"], "on the CPU alone"),
        (["--resources=worker:memory=0Gi"], "more than 0"),
        (["--format=compose", "--resources=worker:disk=1Gi"], "cannot reserve disk"),
        (["--format=slurm", "--image=mine"], "--image cannot take effect"),
        (["--allow_hosts=10.0.0.1/8"], "has host bits set"),
        (["--allow_hosts=gateway"], "Give addresses or networks"),
        (["--allow_hosts=10.0.0.0/8", "--workers=1", "--ps=0"], "opens none"),
        (["--volume=data"], "SOURCE:/PATH"),
        (["--volume=./data:/data"], "PersistentVolumeClaim"),
        (["--volume=a:/data", "--volume=b:/data/"], "Two volumes"),
        (["--volume=a:/work/runs:ro"], "read-only"),
        (["--train_dir=/runs/12:30"], "colon"),
        (["--train_dir=/"], "folder of its own"),
        ([b"--train_dir=caf\xe9"], "not UTF-8"),
        (["--train_dir=hdfs://host/run"], "Mount that storage"),
        (["--max_restarts=-1"], "max_restarts"),
    ],
)
def test_what_a_platform_cannot_take_is_refused_with_its_rule(flags, rule):
    done = try_manifest(*RUN, *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert rule in done.stderr and "Traceback" not in done.stderr


@settings(derandomize=True, database=None, deadline=None)
@given(st.text())
@example(" indented\n---\n\ttab \r\n\x85\u2028\n\n")
def test_any_text_survives_yaml(text):
    assert yaml.safe_load(yaml_text.dump("comment", [{"key": text}])) == {"key": text}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env=hunter2"], "NAME=VALUE"),
        (["--env=TF_CONFIG=1"], "the manifest's own"),
        (["--secret=Keys"], "lower-case"),
        (["--node_selector=pool=spot"], "Give a role and a label"),
        (["--toleration=evaluator:spot"], "the job has only worker, ps"),
        (["--format=compose", "--secret=keys"], "--secret is for Kubernetes"),
        (["--format=slurm", "--toleration=ps:a"], "--toleration is for Kubernetes"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(flags, message):
    refusal = try_manifest(*RUN, *flags)
    assert refusal.returncode == 2 and message in refusal.stderr and "hunter2" not in refusal.stderr


def test_other_formats_carry_a_variable_as_text():
    given = "--env=A=$B 'c'"
    services = yaml.safe_load(manifest(*RUN, given, "--format=compose", "--serve=1"))["services"]
    assert {service["environment"]["A"] for service in services.values()} == {"$$B 'c'"}
    (line,) = (x for x in manifest(*RUN, given, "--format=slurm").splitlines() if " A=" in x)
    assert subprocess.check_output(["bash", "-c", f'{line}; printf %s "$A"']) == b"$B 'c'"
