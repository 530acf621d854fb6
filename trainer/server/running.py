"""Opens the server's ports, and runs it until a signal has drained it."""

import gc
import logging
import re
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvicorn

from trainer import storage
from trainer.errors import ConfigError
from trainer.run.directory import RunDir
from trainer.server import limits
from trainer.server.grpc_services import GrpcServices
from trainer.server.metrics import Metrics
from trainer.server.rest import RestApi
from trainer.server.service import Service

_log = logging.getLogger(__name__)
_LOCAL_POLL_SECS, _REMOTE_POLL_SECS, _CATALOGUE_SECS = 0.05, 0.5, 1.0
# Of the time, for reading the items and building their index.
_CATALOGUE_SHARE = 0.25
# A job that starts with the server has this long to make its folder.
_FOLDER_SECS = 20.0
_GRPC_THREADS = 64
# Longer than a load balancer keeps an idle connection, so that it is the one to close it.
_KEEP_ALIVE_SECS = 650


def serve(service: Service, run_dir: RunDir, host: str, port: int, grpc_port: int) -> None:
    metrics, listener = Metrics(service), _listen(host, port)
    address = f"[{host}]" if ":" in host else host
    rpc_server, grpc_port = _grpc_server(f"{address}:{grpc_port}")
    GrpcServices(service, metrics).add_to(rpc_server)
    server = uvicorn.Server(
        uvicorn.Config(
            RestApi(service, metrics).app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECS,
            timeout_graceful_shutdown=int(limits.PATIENCE_SECS),
        )
    )
    errors: list[BaseException] = []

    def in_background(work: Callable[[Service, RunDir], None]) -> None:
        try:
            work(service, run_dir)
        except BaseException as error:
            errors.append(error)
            server.should_exit = True

    # Uvicorn takes the signals while it runs, and then raises them again.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    # A full collection would otherwise search all of TensorFlow's objects, while requests wait.
    gc.freeze()
    rpc_server.start()
    _log.info(
        "Listening on http://%s:%d/v1/models/%s, and for gRPC on port %d.",
        *(address, listener.getsockname()[1], service.name, grpc_port),
    )

    def drain_grpc() -> None:
        while not server.should_exit:
            time.sleep(_LOCAL_POLL_SECS)
        rpc_server.stop(limits.PATIENCE_SECS).wait()

    (draining := threading.Thread(target=drain_grpc, daemon=True)).start()
    for work in (_follow, _tend_catalogue):
        threading.Thread(target=in_background, args=[work], daemon=True).start()
    server.run([listener])
    draining.join(limits.PATIENCE_SECS)
    if errors:
        raise errors[0]
    _log.info("Answered the requests that had begun, and stopped.")


def _follow(service: Service, run_dir: RunDir) -> None:
    secs = _LOCAL_POLL_SECS if storage.is_local(run_dir.path) else _REMOTE_POLL_SECS
    if not run_dir.newest_export():
        _log.info("Waiting for the first export in %s.", run_dir.export_root)
    if not any(storage.is_folder(run_dir.path) for _ in storage.pauses(_FOLDER_SECS)):
        raise ConfigError(f"{run_dir.path} is no folder. Give the --train_dir of a run.")
    if re.search(r"/export(/\d+)?$", run_dir.path) and not storage.exists(run_dir.join("state")):
        raise ConfigError(f"{run_dir.path} is no run. Give the folder that has export/ in it.")
    while True:
        service.follower.poll()
        if service.refusal and not service.served:
            raise service.refusal
        time.sleep(secs)


def _tend_catalogue(service: Service, run_dir: RunDir) -> None:
    while True:
        began = time.monotonic()
        service.tend_catalogue()
        time.sleep(max((time.monotonic() - began) * (1 / _CATALOGUE_SHARE - 1), _CATALOGUE_SECS))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port} of {host}: {error.strerror or error}. Give another "
            "--port, or a --host that is an address of this machine."
        ) from None


def _grpc_server(address: str) -> tuple[grpc.Server, int]:
    options = [
        ("grpc.max_receive_message_length", limits.MOST_BYTES),
        # Otherwise a second server would share the port, and get half of the requests.
        ("grpc.so_reuseport", 0),
    ]
    pool = ThreadPoolExecutor(_GRPC_THREADS, "grpc")
    server = grpc.server(pool, options=options, maximum_concurrent_rpcs=limits.MOST_QUEUED_REQUESTS)
    try:
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"Cannot listen on {address}. Give another --grpc_port.") from None
