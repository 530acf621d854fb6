"""A real S3 server on loopback, and a proxy in front of it that counts and spoils its replies."""

import contextlib
import http.client
import http.server
import os
import random
import shutil
import subprocess
import threading
import time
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
    """Each of its `faults` spoils one request: an HTTP status, "cut", "lose", or None for no fault.

    To "lose" is to carry the request out, and give no reply. Each request first waits `delay_secs`,
    and is given to `on_request`. The folder `mirror` gets a copy of each change in a bucket.
    """

    request_queue_size = 256
    mirrors_weights = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port = target_port
        self.requests = []
        self.faults = iter(())
        self.delay_secs, self.mirror, self.on_request = 0, None, lambda request: None
        self.mirroring = threading.Lock()

    def spoil(self, share, seed=0):
        chance, kinds = random.Random(seed), [500, 502, 503, "cut", "lose"]
        self.faults = iter(lambda: chance.choice(kinds) if chance.random() < share else None, "")

    def handle_error(self, *arguments):
        """Clients are killed at any moment."""


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self._target = http.client.HTTPConnection("127.0.0.1", self.server.target_port)

    def finish(self):
        self._target.close()
        super().finish()

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        sent = self.rfile.read(length)
        fault = next(self.server.faults, None)
        time.sleep(self.server.delay_secs)
        fault = self.server.on_request(self) or fault
        if isinstance(fault, int) or len(sent) < length:
            self.send_error(fault or 400)
            return
        try:
            reply = self._ask(sent)
        except (OSError, http.client.HTTPException):
            # The store has closed a connection that was idle.
            self._target.close()
            reply = self._ask(sent)
        body = reply.read()
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        self.server.requests.append(Request(self.command, query, len(body)))
        is_wanted = self.server.mirrors_weights or "/state/" in url.path
        if self.server.mirror and is_wanted and reply.status < 300:
            with self.server.mirroring:
                self._copy_change(url.path, query, sent)
        self.close_connection |= bool(fault)
        if fault == "lose":
            return
        self.send_response_only(reply.status)
        headers = {name.title(): value for name, value in reply.getheaders()}
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault else body)

    def _ask(self, sent):
        self._target.request(self.command, self.path, sent, self.headers)
        return self._target.getresponse()

    def _copy_change(self, path, query, sent):
        root = self.server.mirror

        def local(name):
            return root / urllib.parse.unquote(name).lstrip("/").partition("/")[2]

        file, draft = local(path), root / ".mirrored"
        if "uploadId" in query:
            draft = root / f".upload-{hash(query['uploadId'])}"
        if self.command == "DELETE" and not query:
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs(file.parent)
        elif self.command == "PUT" and "partNumber" in query:
            with open(os.open(draft, os.O_RDWR | os.O_CREAT), "r+b") as parts:
                parts.seek((int(query["partNumber"]) - 1) * s3._PART_BYTES)
                parts.write(sent)
        elif self.command == "PUT" or (self.command == "POST" and "uploadId" in query):
            source = self.headers.get("X-Amz-Copy-Source")
            if self.command == "PUT":
                draft.write_bytes(local(source).read_bytes() if source else sent)
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(file)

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

    def hold_run(self, shell):
        """Keeps a shell's run here. Its `train_dir` is then a copy, that only the test sees."""
        shell.run_path, self.proxy.mirror = f"{self.url}/run", shell.folder
        (shell.folder / "tmp").mkdir()
        shell.environment |= {**self.variables, "TMPDIR": str(shell.folder / "tmp")}

    def put(self, key, content):
        """Stores bytes or a local file, and returns the URL."""
        body = content if isinstance(content, bytes) else content.read_bytes()
        s3.client().put_object(Bucket=self.name, Key=key, Body=body)
        return f"{self.url}/{key}"


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with running(tmp_path_factory.mktemp("minio")) as port:
        yield port


@contextlib.contextmanager
def new_bucket(minio_port):
    """An empty bucket, which this process reaches through the proxy."""
    with Proxy(minio_port) as proxy, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        made = Bucket(uuid.uuid4().hex, proxy, point_at(proxy.server_port, patch))
        s3.client().create_bucket(Bucket=made.name)
        try:
            yield made
        finally:
            proxy.shutdown()
            s3.client.cache_clear()


@pytest.fixture
def bucket(minio_port):
    with new_bucket(minio_port) as made:
        yield made
