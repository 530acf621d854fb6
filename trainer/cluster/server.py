"""Starts TensorFlow's gRPC server for a task."""

import contextlib
import logging
import os
import socket
import sys

import tensorflow as tf

from trainer.cluster.topology import Topology, is_loopback, split_address
from trainer.errors import ConfigError

_log = logging.getLogger(__name__)

# Servers drop a client that pings more often than every five minutes, so heartbeats detect
# frozen peers instead. The time-out still drops a connection whose data goes unacknowledged.
_GRPC_OPTIONS = "grpc.keepalive_time_ms=360000,grpc.keepalive_timeout_ms=10000"
_OPTIONS_VARIABLE = "TF_GRPC_DEFAULT_OPTIONS"
# Unless it is 0, gRPC sends calls between tasks to any http_proxy.
_PROXY_OPTION = "grpc.enable_http_proxy"
# A server cannot be stopped, so a second run in this process uses the first one's.
_SERVERS: dict[str, tf.distribute.Server] = {}


def start(topology: Topology, config: tf.compat.v1.ConfigProto) -> str:
    """Starts this task's server, before any other use of a device, and returns its target."""
    task = topology.task
    key = f"{task} {topology.jobs()}"
    if key not in _SERVERS:
        host, port = split_address(topology.addresses[task])
        check_port(topology)
        options = os.environ.get(_OPTIONS_VARIABLE, _GRPC_OPTIONS)
        if _PROXY_OPTION not in options:
            os.environ[_OPTIONS_VARIABLE] = f"{options},{_PROXY_OPTION}=0".lstrip(",")
        try:
            server = tf.distribute.Server(
                tf.train.ClusterSpec(topology.jobs()),
                job_name=task.type,
                task_index=task.index,
                protocol="grpc",
                config=config,
                start=False,
            )
        except tf.errors.OpError as error:
            raise ConfigError(
                f"{topology.name(task)} could not start its server: {error.message}. Check that "
                "the port is free."
            ) from None
        if is_loopback(host):
            _accept_only_local_connections(port)
        server.start()
        _SERVERS[key] = server
    return str(_SERVERS[key].target)


def check_port(topology: Topology) -> None:
    _, port = split_address(topology.addresses[topology.task])
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise ConfigError(
                f"{topology.name(topology.task)} cannot use port {port}: {error.strerror}. Stop "
                "whatever holds the port, or give this task another."
            ) from None


def _accept_only_local_connections(port: int) -> None:
    """The server listens on every interface whatever its address, and has no authentication."""
    if sys.platform != "linux":
        _log.warning("Port %d is open to the network. Block it with a firewall.", port)
        return
    restricted = False
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as found:
                if found.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                if found.getsockname()[1] != port:
                    continue
                if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                    restricted = True
                elif not is_loopback(found.getpeername()[0].removeprefix("::ffff:")):
                    # Someone connected in the moment before the restriction.
                    found.shutdown(socket.SHUT_RDWR)
    if not restricted:
        raise ConfigError(
            f"Port {port} could not be limited to local connections, which needs Linux 5.7 or "
            "later. On a trusted network, give the task this machine's name instead."
        )
