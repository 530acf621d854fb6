"""Starts TensorFlow's gRPC server for a task."""

import copy
import os
import socket
from typing import NamedTuple

import tensorflow as tf

from trainer.base.graphs import ConfigProto
from trainer.cluster.firewall import ALLOW_HOSTS_VARIABLE, Firewall, parse_networks
from trainer.cluster.topology import Topology, split_address
from trainer.errors import ConfigError

# Servers drop a client that pings more often than every five minutes, so heartbeats detect
# frozen peers instead. The time-out still drops a connection whose data goes unacknowledged.
# A task that has restarted would by default not be called again for a second.
_GRPC_OPTIONS = (
    "grpc.keepalive_time_ms=360000,grpc.keepalive_timeout_ms=10000,"
    "grpc.initial_reconnect_backoff_ms=100"
)
_OPTIONS_VARIABLE = "TF_GRPC_DEFAULT_OPTIONS"
# Unless it is 0, gRPC sends calls between tasks to any http_proxy.
_PROXY_OPTION = "grpc.enable_http_proxy"


class Started(NamedTuple):
    server: tf.distribute.Server
    firewall: Firewall


# A server cannot be stopped, so a second run in this process uses the first one's.
_SERVERS: dict[str, Started] = {}


def start(topology: Topology, config: ConfigProto) -> Started:
    """Starts this task's server, before any other use of a device. No peer is admitted yet."""
    task, jobs = topology.task, topology.jobs()
    job, index = task.type, task.index
    if _introduces_itself(topology, config):
        # TensorFlow insists that a session's cluster give its server a new name.
        job, index, jobs = "unnamed", 0, {"unnamed": {0: topology.addresses[task]}}
    key = f"{task} {topology.jobs()}"
    if key not in _SERVERS:
        _, port = split_address(topology.addresses[task])
        allowed = parse_networks(os.environ.get(ALLOW_HOSTS_VARIABLE, ""))
        check_port(topology)
        options = os.environ.get(_OPTIONS_VARIABLE, _GRPC_OPTIONS)
        if _PROXY_OPTION not in options:
            os.environ[_OPTIONS_VARIABLE] = f"{options},{_PROXY_OPTION}=0".lstrip(",")
        firewall = Firewall(port, allowed)
        try:
            with firewall.guarding():
                server = tf.distribute.Server(
                    tf.train.ClusterSpec(jobs),
                    job_name=job,
                    task_index=index,
                    protocol="grpc",
                    config=config,
                    start=False,
                )
        except tf.errors.OpError as error:
            raise ConfigError(
                f"{topology.name(task)} could not start its server: {error.message}. Check that "
                "the port is free."
            ) from None
        server.start()
        _SERVERS[key] = Started(server, firewall)
    return _SERVERS[key]


def session_config(topology: Topology, config: ConfigProto) -> ConfigProto:
    """The config for sessions on this task's server."""
    own = copy.deepcopy(config)
    if _introduces_itself(topology, config):
        own.cluster_def.CopyFrom(tf.train.ClusterSpec(topology.jobs()).as_cluster_def())
        own.experimental.share_session_state_in_clusterspec_propagation = True
    return own


def _introduces_itself(topology: Topology, config: ConfigProto) -> bool:
    """Whether each session tells the ps tasks where this worker is. So they need not know it.

    Collectives find their peers only through the server's own cluster.
    """
    has_collectives = config.experimental.collective_group_leader
    return bool(topology.ps) and topology.task in topology.workers and not has_collectives


def check_port(topology: Topology) -> None:
    """Refuses a port that this task cannot listen on."""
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
