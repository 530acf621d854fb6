"""`serve` beside a job that follows a folder: `python -m benchmarks.serving`. It needs wrk."""

import argparse
import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks import processes
from trainer.launchers.children import reserve_port

ITEMS, WIDTH, FILE_ROWS, FILE_STEPS = 1000, 32, 1000, 2
PATH = "/v1/models/model:predict"
LOAD = """
wrk.method = "POST"
local bodies, n = {}, 0
function init()
  for i = 1, 5000 do
    local row = string.format('{"user": "%%d", "item": "%%d"}', math.random(%d), math.random(%d))
    bodies[i] = wrk.format(nil, nil, nil, '{"instances": [' .. row .. ']}')
  end
end
function request() n = n %% #bodies + 1; return bodies[n] end
function done(all, latency)
  local failed = all.errors.status + all.errors.read + all.errors.write + all.errors.timeout
  io.write(string.format("\\n%%f %%f %%d", all.requests / all.duration * 1e6,
                         latency:percentile(99) / 1e3, failed))
end
"""


def wait_until(condition: Callable[[], object], secs: float = 1200) -> None:
    deadline = time.monotonic() + secs
    while not condition():
        if time.monotonic() > deadline:
            raise processes.BenchmarkError(f"Nothing came of waiting for {secs} s.")
        time.sleep(0.01)


class Shop(contextlib.ExitStack):
    """A run whose table `query` has so many `users`, with the job that follows its folder.

    `secs` is its follow_secs and its update_secs.
    """

    def __init__(self, folder: Path, users: int, secs: float) -> None:
        super().__init__()
        self.secs = secs
        self.folder, self.users, self.train_dir = folder, users, folder / "run"
        self._random, self._files = np.random.default_rng(0), 0

    def start(self) -> None:
        (self.folder / "data").mkdir(parents=True)
        self._add(np.arange(self.users))
        settings = {"TRAIN_DATA": self.folder / "data", "QUERY": "user", "ITEM": "item"}
        settings |= {"Trainer.follow_secs": self.secs, "Trainer.update_secs": self.secs}
        settings |= {"TwoTower.embedding_size": WIDTH}
        flags = [f"--gin.{name}={value}" for name, value in settings.items()]
        self.job = self._run("job", "trainer", "--gin_file=retrieval.gin", self._run_flag, *flags)
        log = self.folder / "job.log"
        wait_until(lambda: "Waiting for data" in log.read_text().partition("Exported")[2])
        # A whole export of the trained table, so that the wrapper serves the same weights.
        command = [sys.executable, "-m", "trainer", "export", self._run_flag]
        subprocess.run(command, check=True, capture_output=True, timeout=1200)
        self.export = max(self.train_dir.glob("export/[0-9]*"))

    def serve(self) -> tuple[subprocess.Popen, int, int]:
        port, grpc_port = self._port(), self._port()
        ports = [f"--port={port}", f"--grpc_port={grpc_port}"]
        server = self._run("serve", "trainer", "serve", self._run_flag, *ports)
        wait_until(lambda: is_ready(port))
        return server, port, grpc_port

    def wrap(self) -> int:
        port = self._port()
        self._run("wrapper", "benchmarks.peers.asgi_wrapper", str(self.export), str(port))
        wait_until(lambda: is_ready(port))
        return port

    def add_file(self, port: int) -> float:
        """Adds old and new users. Returns the seconds until a reply has all their training."""
        step, _ = ask(port, 0)
        new = np.arange(self.users, self.users + FILE_ROWS // 2)
        self._add(np.concatenate([new, self._random.integers(self.users, size=len(new))]))
        self.users, began = new[-1] + 1, time.monotonic()
        wait_until(lambda: ask(port, 0)[0] == step + FILE_STEPS)
        secs = time.monotonic() - began
        if not any(ask(port, new[0])[1]["query"][:-1]):
            raise processes.BenchmarkError("A new user has no vector.")
        return secs

    def load(self, port: int, secs: int) -> tuple[float, float]:
        """One-row requests a second from 32 clients, and their 99th percentile in milliseconds."""
        (script := self.folder / "load.lua").write_text(LOAD % (self.users, ITEMS))
        command = [
            "wrk",
            "-t1",
            "-c32",
            f"-d{secs}s",
            f"-s{script}",
            f"http://127.0.0.1:{port}{PATH}",
        ]
        output = subprocess.run(command, check=True, capture_output=True, timeout=2 * secs + 60)
        rate, slowest, failed = map(float, output.stdout.splitlines()[-1].split())
        if failed:
            raise processes.BenchmarkError(f"{failed:.0f} requests failed.")
        return rate, slowest

    @property
    def _run_flag(self) -> str:
        return f"--train_dir={self.train_dir}"

    def _add(self, users: np.ndarray) -> None:
        table = pa.table({"user": users, "item": self._random.integers(ITEMS, size=len(users))})
        pyarrow.parquet.write_table(table, draft := self.folder / "data" / ".draft")
        # So that the rename comes at any moment of the job's wait.
        time.sleep(self._random.uniform(0.01, self.secs + 0.01))
        draft.rename(draft.with_name(f"{self._files}.parquet"))
        self._files += 1

    def _port(self) -> int:
        return self.enter_context(reserve_port()).getsockname()[1]

    def _run(self, name: str, module: str, *arguments: str) -> subprocess.Popen:
        command, log = [sys.executable, "-m", module, *arguments], self.folder / f"{name}.log"
        cache = {"TRAINER_CACHE_DIR": str(self.folder / "cache")}
        return self.enter_context(processes.started(command, log, cache))


def request(
    port: int, path: str, body: str | None = None
) -> tuple[http.client.HTTPResponse, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request("POST" if body else "GET", path, body)
        response = link.getresponse()
        return response, response.read()


def is_ready(port: int) -> bool:
    with contextlib.suppress(ConnectionError):
        return request(port, "/readyz")[0].status == 200
    return False


def ask(port: int, user: int) -> tuple[int, dict[str, list[float]]]:
    response, body = request(
        port, PATH, json.dumps({"instances": [{"user": str(user), "item": "0"}]})
    )
    return int(response.headers["Trainer-Step"]), json.loads(body)["predictions"][0]


def counter(process: subprocess.Popen, file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/{file}").read_text())[0])


def resident_megabytes(process: subprocess.Popen) -> float:
    return counter(process, "status", "VmRSS") * 1024 / 1e6


def median_millis(call: Callable[[], object]) -> float:
    times = []
    for _ in range(1000):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e3 * float(np.median(times))


def grpc_and_direct(shop: Shop, grpc_port: int) -> tuple[float, float]:
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    sizes = {"user": shop.users, "item": ITEMS}
    ids = {n: tf.constant([str(k * 7919 % size) for k in range(100)]) for n, size in sizes.items()}
    inputs = {name: tf.make_tensor_proto(values) for name, values in ids.items()}
    asked = predict_pb2.PredictRequest(model_spec={"name": "model"}, inputs=inputs)
    model = tf.saved_model.load(str(shop.export))
    with grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)]) as link:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(link)
        remote = median_millis(lambda: stub.Predict(asked, timeout=30))
    return remote, median_millis(lambda: model.signatures["serving_default"](**ids))


@contextlib.contextmanager
def files_arriving(shop: Shop, port: int) -> Iterator[None]:
    is_over = threading.Event()

    def add() -> None:
        while not is_over.is_set():
            shop.add_file(port)

    (thread := threading.Thread(target=add)).start()
    yield
    is_over.set()
    thread.join()


def measure_requests(shop: Shop, port: int, grpc_port: int, secs: int) -> None:
    wrapper, rounds = shop.wrap(), []
    for _ in range(3):
        rounds.append([*shop.load(wrapper, secs), *shop.load(port, secs)])
        with files_arriving(shop, port):
            rounds[-1] += shop.load(port, secs)
    figures = np.median(rounds, 0).reshape(3, 2)
    for name, (rate, slowest) in zip(("wrapper", "serve", "serve, updating"), figures, strict=True):
        print(f"{name}: {rate:,.0f} requests a second, 99th percentile {slowest:.1f} ms")
    print(
        "100 rows: {:.2f} ms by gRPC, {:.2f} ms directly".format(*grpc_and_direct(shop, grpc_port))
    )


def measure_updates(shop: Shop, server: subprocess.Popen, port: int, files: int) -> None:
    written, times, sizes = counter(shop.job, "io", "wchar"), [], []
    for _ in range(files):
        times.append(shop.add_file(port))
        sizes.append(resident_megabytes(server))
    written = (counter(shop.job, "io", "wchar") - written) / files
    whole = sum(path.stat().st_size for path in shop.export.rglob("*") if path.is_file())
    print(
        "Seconds to a reply: median {:.2f}, 99th percentile {:.2f}".format(
            *np.percentile(times, [50, 99])
        )
    )
    print(f"Written a file: {written / 1e6:.2f} MB, {written / whole:.2%} of {whole / 1e6:.0f} MB")
    print(
        "Server's MB, by tenths:", *(f"{np.median(each):.0f}" for each in np.array_split(sizes, 10))
    )
    print(f"Server's peak MB: {counter(server, 'status', 'VmHWM') * 1024 / 1e6:.0f}")
    print(f"Weights and keys: {shop.users * (4 * WIDTH + 8) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--users", type=int, default=10**6, help="rows of the large table")
    parser.add_argument("--files", type=int, default=120, help="new files, one after another")
    parser.add_argument("--seconds", type=int, default=5, help="of each load; 0 for none")
    parser.add_argument("--period", type=float, default=1, help="follow_secs and update_secs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with Shop(Path(folder, "tiny"), ITEMS, options.period) as shop:
            shop.start()
            server, port, _ = shop.serve()
            shop.add_file(port)
            print(f"Server's MB with next to no weights: {resident_megabytes(server):.0f}")
        with Shop(Path(folder, "large"), options.users, options.period) as shop:
            shop.start()
            server, port, grpc_port = shop.serve()
            if options.files:
                measure_updates(shop, server, port, options.files)
            if options.seconds:
                measure_requests(shop, port, grpc_port, options.seconds)


if __name__ == "__main__":
    main()
