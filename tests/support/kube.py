"""A real Kubernetes API server and Job controller on loopback, with the test as the kubelet."""

import contextlib
import json
import re
import secrets
import socket
import ssl
import subprocess
import urllib.request
import uuid

from tests.support.harness import wait_until
from tests.support.launching import logs, need_programs, running

# The controller's back-off counts from a pod's end, so one that ended long ago is replaced at once.
_LONG_AGO = "2020-01-01T00:00:00Z"


@contextlib.contextmanager
def control_plane(folder):
    need_programs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    store, peer, url = (
        f"{s}://127.0.0.1:{p}" for s, p in zip(("http", "http", "https"), _ports(3), strict=True)
    )
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "key", "2048"], cwd=folder, check=True)
    plane = ControlPlane(folder, url, token)
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    server = f"""kube-apiserver --etcd-servers={store} --cert-dir=. --token-auth-file=tokens
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={url.split(":")[-1]}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer={url} --authorization-mode=RBAC"""
    controller = """kube-controller-manager --kubeconfig=kubeconfig --secure-port=0
        --leader-elect=false --controllers=job,serviceaccount"""
    with contextlib.ExitStack() as stack:
        for command in map(str.split, (etcd, server, controller)):
            if command[0] == "kube-controller-manager":
                wait_until(plane.is_ready, explain=lambda: logs(folder))
            stack.enter_context(running(command, folder / f"{command[0]}.log", cwd=folder))
        yield plane


def _ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class ControlPlane:
    def __init__(self, folder, url, token):
        self._folder, self._url, self._token = folder, url, token
        self._certificate = str(folder / "apiserver.crt")
        cluster = {"server": url, "certificate-authority": self._certificate}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def is_ready(self):
        try:
            return self.request("/readyz", parse=bytes) == b"ok"
        except OSError:
            return False

    def request(self, path, method="GET", body=None, parse=json.loads):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        context = ssl.create_default_context(cafile=self._certificate)
        # The server's own authority lacks an extension that Python 3.13 asks for.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        with opener.open(request, timeout=30) as response:
            return parse(response.read())

    def kubectl(self, *arguments, text):
        own = [f"--kubeconfig={self._folder}/kubeconfig", f"--cache-dir={self._folder}/cache"]
        command = ["kubectl", *own, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)


class Namespace:
    """A new namespace, which admits only pods that meet the restricted security standard."""

    def __init__(self, plane):
        self._plane = plane
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        body = {"metadata": {"name": self.name, "labels": labels}}
        plane.request("/api/v1/namespaces", "POST", body)
        wait_until(lambda: self.items("serviceaccounts"))

    def try_apply(self, text):
        options = [f"--namespace={self.name}", "--validate=strict", "--warnings-as-errors"]
        return self._plane.kubectl("apply", *options, "--filename=-", text=text)

    def apply(self, text):
        done = self.try_apply(text)
        assert done.returncode == 0, done.stderr

    def items(self, kind, group="api/v1"):
        return self._plane.request(f"/{group}/namespaces/{self.name}/{kind}")["items"]

    def waiting_pods(self):
        """The pods that no kubelet has finished with, by hostname."""
        return {
            pod["spec"]["hostname"]: pod
            for pod in self.items("pods")
            if pod["status"]["phase"] == "Pending" and "deletionTimestamp" not in pod["metadata"]
        }

    def pod(self, hostname):
        return wait_until(lambda: self.waiting_pods().get(hostname), 60)

    def outcomes(self):
        """Why each Job that has ended did so."""
        return {
            job["metadata"]["name"]: condition["reason"]
            for job in self.items("jobs", "apis/batch/v1")
            for condition in job["status"].get("conditions", [])
            if condition["type"] in ("Complete", "Failed")
        }

    def report_exit(self, pod, code, preempted=False):
        (container,) = pod["spec"]["containers"]
        state = {"terminated": {"exitCode": code, "finishedAt": _LONG_AGO}}
        seen = {"name": container["name"], "image": container["image"], "state": state}
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [seen]}
        if preempted:
            status["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
        path = f"/api/v1/namespaces/{self.name}/pods/{pod['metadata']['name']}/status"
        self._plane.request(path, "PATCH", {"status": status})


def resolve(pod):
    """The command and the variables that a kubelet gives a pod's container."""
    (container,) = pod["spec"]["containers"]
    variables = {}

    def expand(text):
        return re.sub(
            r"\$\$|\$\(([^)]*)\)",
            lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]),
            text,
        )

    for variable in container.get("env", []):
        if "valueFrom" in variable:
            path = variable["valueFrom"]["fieldRef"]["fieldPath"]
            kind, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", path).groups()
            variables[variable["name"]] = pod["metadata"][kind][key]
        else:
            variables[variable["name"]] = expand(variable["value"])
    return [expand(text) for text in (*container["command"], *container["args"])], variables
