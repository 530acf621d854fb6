"""The Kubernetes manifests, on a real API server and Job controller."""

import json

import psutil
import pytest
import yaml

from tests.support import kube, launching, netns
from tests.support.harness import read_json, wait_until
from tests.support.launching import AWKWARD, ROOT, manifest
from trainer.cluster.discovery import discover
from trainer.config.text import ConfigText

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with kube.control_plane(tmp_path_factory.mktemp("kube")) as plane:
        yield plane


@pytest.fixture
def namespace(plane):
    return kube.Namespace(plane)


def jobs(*flags):
    return manifest("--format=kubernetes", "--name=job", "--workers=2", "--train_dir=run", *flags)


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


def test_the_examples_are_accepted_and_a_misspelt_field_is_not(namespace):
    example = (ROOT / "launch/kubernetes.yaml").read_text()
    refusal = namespace.try_apply(example.replace("subdomain:", "subDomain:"))
    assert "unknown field" in refusal.stderr
    namespace.apply((ROOT / "launch/claim.yaml").read_text())
    namespace.apply(example)
    hosts = {f"fashion-{task}" for task in ("worker-0", "worker-1", "ps-0", "evaluator-0")}
    wait_until(lambda: namespace.waiting_pods().keys() == hosts)
    (claim,) = namespace.items("persistentvolumeclaims")
    volumes = namespace.pod("fashion-ps-0")["spec"]["volumes"]
    assert {"claimName": claim["metadata"]["name"]} in [
        volume.get("persistentVolumeClaim") for volume in volumes
    ]


def test_each_role_gets_its_resources_and_only_its_peers_may_connect(namespace):
    asked = ["--resources=worker:cpu=0.5,memory=1.5Gi,gpu=2", "--resources=ps:memory=16G"]
    namespace.apply(jobs(*asked, "--tensorboard", "--volume=data:/a:ro", "--volume=data:/b"))
    namespace.apply(jobs("--name=y"))
    worker, ps, stranger = map(namespace.pod, ["job-worker-1", "job-ps-0", "y-ps-0"])
    assert [pod["spec"]["containers"][0]["resources"]["requests"] for pod in (worker, ps)] == [
        {"cpu": "500m", "memory": "1536Mi", "nvidia.com/gpu": "2"},
        {"cpu": "2", "memory": "16Gi"},
    ]
    (tensorboard,) = namespace.items("deployments", "apis/apps/v1")
    pods = [worker, ps, stranger, tensorboard["spec"]["template"]]
    policy = namespace.items("networkpolicies", "apis/networking.k8s.io/v1")[0]["spec"]
    (rule,) = policy["ingress"]
    (source,) = rule["from"]
    assert list(source) == ["podSelector"]
    for selector in (policy["podSelector"], source["podSelector"]):
        assert [selects(selector["matchLabels"], p) for p in pods] == [True, True, False, False]


def test_servers_have_probes_and_a_service_and_cannot_reach_the_tasks(namespace):
    namespace.apply(jobs("--serve=3", "--resources=serve:memory=9Gi"))
    (servers,) = namespace.items("deployments", "apis/apps/v1")
    pod, services = servers["spec"]["template"], namespace.items("services")
    (container,) = pod["spec"]["containers"]
    assert servers["spec"]["replicas"] == 3 and container["resources"]["limits"]["memory"] == "9Gi"
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("liveness", "readiness")]
    assert probes == ["/healthz", "/readyz"] and "--host=0.0.0.0" in container["args"]
    assert [mount.get("readOnly") for mount in container["volumeMounts"]] == [None, True]
    (service,) = (each["spec"] for each in services if selects(each["spec"]["selector"], pod))
    assert [port["targetPort"] for port in service["ports"]] == [8501, 8500]
    policy = namespace.items("networkpolicies", "apis/networking.k8s.io/v1")[0]["spec"]
    assert not selects(policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"], pod)


def test_awkward_text_reaches_the_pod_unchanged(namespace):
    binding = f"NOTE = {AWKWARD!r}"
    namespace.apply(jobs(f"--train_dir=/runs/{AWKWARD}", f"--gin_bindings={binding}"))
    command, _ = kube.resolve(namespace.pod("job-worker-1"))
    assert {"--task=1", f"--train_dir=/runs/{AWKWARD}"} <= set(command)
    (stored,) = namespace.items("configmaps")
    assert stored["data"]["config.gin"] == ConfigText([], [binding]).text


@pytest.mark.parametrize("code", [1, 2])
def test_a_real_error_fails_the_job_at_once(namespace, code):
    namespace.apply(jobs())
    namespace.report_exit(namespace.pod("job-worker-1"), code)
    assert wait_until(namespace.outcomes) == {"job-worker": "PodFailurePolicy"}
    assert list(namespace.waiting_pods()) == ["job-ps-0"]


def test_a_lost_peer_and_a_preemption_are_retried_until_the_task_itself_gives_up(namespace):
    namespace.apply(jobs("--max_restarts=0"))
    for code, preempted in [(143, True), (200, False), (2, True), (137, False), (1, False)]:
        namespace.report_exit(namespace.pod("job-ps-0"), code, preempted)
    assert wait_until(namespace.outcomes) == {"job-ps": "PodFailurePolicy"}


def test_a_tfjobs_pods_and_other_objects_are_accepted(namespace):
    text = manifest("--format=tfjob", "--workers=2", "--evaluator", f"--train_dir={AWKWARD}")
    *others, tfjob = yaml.safe_load_all(text)
    replicas = tfjob["spec"]["tfReplicaSpecs"]
    assert {role: (r["replicas"], r["restartPolicy"]) for role, r in replicas.items()} == {
        "Worker": (2, "ExitCode"),
        "PS": (1, "ExitCode"),
        "Evaluator": (1, "ExitCode"),
    }
    for role, replica in replicas.items():
        replica["template"]["metadata"]["name"] = role.lower()
        others.append({"apiVersion": "v1", "kind": "Pod", **replica["template"]})
    namespace.apply(json.dumps({"apiVersion": "v1", "kind": "List", "items": others}))
    commands = [kube.resolve(pod)[0][3:] for pod in namespace.items("pods")]
    hosts = ["--worker_hosts=trainer-worker-0:2222,trainer-worker-1:2222"]
    hosts += ["--ps_hosts=trainer-ps-0:2222"]
    expected = [*hosts, f"--train_dir={AWKWARD}", "--gin_file=/etc/trainer/config.gin"]
    assert commands == [expected] * 3


class Kubelet:
    """Starts the pods that the Job controller makes, and reports how they end."""

    def __init__(self, namespace, engine, claims):
        self._namespace, self._engine, self._claims = namespace, engine, claims
        self.processes = {}
        self.exits = []

    def tend(self):
        for host, pod in self._namespace.waiting_pods().items():
            if host not in self.processes:
                self.processes[host] = self._engine.start(self._container(host, pod))
            elif (code := self.processes[host].poll()) is not None:
                del self.processes[host]
                self.exits.append((host, code if code >= 0 else 128 - code))
                self._namespace.report_exit(pod, self.exits[-1][1])

    def run_until(self, condition):
        return wait_until(lambda: self.tend() or condition(), 240, self._engine.logs)

    def _container(self, host, pod):
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        maps = {m["metadata"]["name"]: m["data"] for m in self._namespace.items("configmaps")}
        files, mounts = {}, {}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if "configMap" in volume:
                files |= {f"{path}/{k}": v for k, v in maps[volume["configMap"]["name"]].items()}
            elif claim := volume.get("persistentVolumeClaim"):
                mounts[path] = self._claims / claim["claimName"] / mount.get("subPath", "")
        return launching.Container(host, *kube.resolve(pod), files, mounts)


def dns_names(namespace, count):
    """Each pod's name in the cluster's DNS, by Kubernetes' rule for a headless Service."""
    (service,) = namespace.items("services")
    name, spec = service["metadata"]["name"], service["spec"]
    assert spec["clusterIP"] == "None" and spec["publishNotReadyAddresses"]
    wait_until(lambda: len(namespace.waiting_pods()) == count)
    return {
        host: [f"{host}.{name}"]
        for host, pod in namespace.waiting_pods().items()
        if pod["spec"]["subdomain"] == name and selects(spec["selector"], pod)
    }


def test_a_killed_task_restarts_in_its_pod_and_a_lost_pod_is_outwaited(namespace, tmp_path):
    launching.need_hosts()
    job, mounted = launching.HeldJob(tmp_path), tmp_path / "it's a $RUN"
    run = tmp_path / "claims/trainer-runs" / mounted.relative_to("/")
    # By this setting alone, peers would give up long before any task had loaded TensorFlow.
    impatient = "--gin.Trainer.startup_timeout_secs=0.1"
    namespace.apply(jobs(f"--train_dir={mounted}", "--start_new_model", *job.flags, impatient))
    names = dns_names(namespace, 3)

    def restarts(task):
        return read_json(run / f"state/tasks/{task}.json")["restarts"]

    with netns.Network(names, names) as network, launching.Engine(network, tmp_path) as engine:
        kubelet = Kubelet(namespace, engine, tmp_path / "claims")
        kubelet.run_until(lambda: job.is_under_way(run))
        (task,) = psutil.Process(kubelet.processes["job-worker-1"].pid).children()
        task.kill()
        network.cut("job-ps-0")
        launching.kill(kubelet.processes["job-ps-0"])
        kubelet.run_until(lambda: kubelet.exits and "job-ps-0" in kubelet.processes)
        network.heal("job-ps-0")
        job.release()
        kubelet.run_until(lambda: len(namespace.outcomes()) == 2)
        assert set(namespace.outcomes().values()) == {"CompletionsReached"}, engine.logs()
        assert [each for each in kubelet.exits if each[1]] == [("job-ps-0", 137)]
        assert [restarts(task) for task in ("worker-0", "worker-1", "ps-0")] == [0, 1, 1]
        assert all(network.traffic(host)[0] > 10**4 for host in names)
    job.assert_trained(run)


def test_a_role_that_runs_out_of_restarts_ends_the_others(namespace, tmp_path):
    launching.need_hosts()
    namespace.apply(jobs(f"--train_dir={tmp_path / 'run'}", "--workers=1", "--max_restarts=0"))
    names = dns_names(namespace, 2)
    namespace.report_exit(namespace.pod("job-ps-0"), 137)
    # The heartbeat that the killed process left.
    beats = tmp_path / "claims/trainer-runs" / str(tmp_path / "run").lstrip("/") / "state/tasks"
    beats.mkdir(parents=True)
    (beats / "ps-0.json").write_text('{"task": "ps-0", "state": "serving"}')
    for folder in (beats, *beats.parents[:2]):
        folder.chmod(0o777)
    with netns.Network(names, names) as network, launching.Engine(network, tmp_path) as engine:
        kubelet = Kubelet(namespace, engine, tmp_path / "claims")
        kubelet.run_until(lambda: len(namespace.outcomes()) == 2)
    assert sorted(kubelet.exits) == [("job-ps-0", 1), ("job-worker-0", 1)]
    assert "ps-0 was killed" in (tmp_path / "job-worker-0.log").read_text()


def test_pods_get_their_credentials_and_places_and_s3_needs_no_claim(namespace):
    options = ["--env=A=$(HOME) $$ b=c", "--secret=keys", "--service_account=default"]
    options += ["--pull_secret=registry", "--node_selector=worker:example.com/pool=spot"]
    options += ["--toleration=worker:spot", "--metrics_port=9100", "--tensorboard", "--serve=1"]
    namespace.apply(jobs(*options, "--train_dir=s3://bucket/run"))
    worker, ps = (namespace.pod(name)["spec"] for name in ("job-worker-1", "job-ps-0"))
    others = [d["spec"]["template"]["spec"] for d in namespace.items("deployments", "apis/apps/v1")]
    for pod in (worker, ps, *others):
        (container,) = pod["containers"]
        assert {"name": "A", "value": "$$(HOME) $$$$ b=c"} in container["env"]
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert not any("persistentVolumeClaim" in volume for volume in pod["volumes"])
    assert worker["nodeSelector"] == {"example.com/pool": "spot"} and "nodeSelector" not in ps
    assert {"key": "spot", "operator": "Exists"} in worker["tolerations"]
    assert "--metrics_port=9100" in worker["containers"][0]["args"]


def test_a_pod_of_a_resized_job_knows_its_own_address(plane, namespace):
    namespace.apply(jobs())
    path = f"/apis/batch/v1/namespaces/{namespace.name}/jobs/job-worker"
    plane.request(path, "PATCH", {"spec": {"parallelism": 3, "completions": 3}})
    (container,) = namespace.pod("job-worker-2")["spec"]["containers"]
    flags = dict(argument[2:].split("=") for argument in container["args"])
    hosts = {name: flags.get(name) for name in ("master_host", "worker_hosts", "ps_hosts")}
    environ = {each["name"]: each.get("value") for each in container["env"]}
    cluster, _ = discover(job="worker", task=2, **hosts, environ=environ)
    assert cluster["worker"] == {n: f"job-worker-{n}.job:2222" for n in range(3)}
