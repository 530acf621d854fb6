"""A real S3 server on loopback, and a proxy in front of it that counts and spoils its replies."""

import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import threading
import urllib.parse
import uuid
from typing import NamedTuple

import pytest

from tests.support import harness
from trainer.launchers.children import reserve_port
from trainer.storage import s3

KEYS = {"AWS_ACCESS_KEY_ID": "trainer", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
REGION = "us-east-1"


@contextlib.contextmanager
def running(folder, region=REGION):
    """Gives the port of a new server."""
    if not shutil.which("minio"):
        pytest.skip("it needs minio: see .ci/install-system")
    own = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    own |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    own |= {"MINIO_SITE_REGION": region}
    with reserve_port() as held:
        port = held.getsockname()[1]
        command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
        with subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL) as process:
            try:
                harness.wait_until(lambda: _is_ready(port))
                yield port
            finally:
                process.kill()


def _is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False


def point_at(port, monkeypatch, region=REGION):
    """Without all of these variables, the client would ask a cloud's metadata address."""
    endpoint = f"http://127.0.0.1:{port}"
    variables = {**KEYS, "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": region}
    variables |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    s3.client.cache_clear()
    return variables


class Request(NamedTuple):
    method: str
    query: dict
    reply_bytes: int


class Proxy(http.server.ThreadingHTTPServer):
    """Each of its `faults` spoils one request: an HTTP status, "cut", or None for no fault."""

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port = target_port
        self.requests = []
        self.faults = iter(())


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = next(self.server.faults, None)
        if isinstance(fault, int):
            self.send_error(fault)
            return
        target = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
        with contextlib.closing(target):
            target.request(self.command, self.path, sent, self.headers)
            reply = target.getresponse()
            body = reply.read()
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        self.server.requests.append(Request(self.command, query, len(body)))
        self.send_response_only(reply.status)
        headers = {name.title(): value for name, value in reply.getheaders()}
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)
        self.close_connection |= bool(fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


class Bucket(NamedTuple):
    name: str
    proxy: Proxy
    variables: dict

    @property
    def url(self):
        return f"s3://{self.name}"

    def put(self, key, content):
        """Stores bytes or a local file, and returns the URL."""
        body = content if isinstance(content, bytes) else content.read_bytes()
        s3.client().put_object(Bucket=self.name, Key=key, Body=body)
        return f"{self.url}/{key}"


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with running(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(minio_port, monkeypatch):
    """An empty bucket, which this process reaches through the proxy."""
    with Proxy(minio_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        made = Bucket(uuid.uuid4().hex, proxy, point_at(proxy.server_port, monkeypatch))
        s3.client().create_bucket(Bucket=made.name)
        yield made
        proxy.shutdown()
