"""Limits who can connect to a task's port.

TensorFlow's server listens on every interface whatever its address, and has no authentication. So
a decoy socket takes the port first, and the server then shares it. The kernel gives connections
from the job's hosts to the server, and all others to the decoy, which never answers.
"""

import contextlib
import ipaddress
import logging
import os
import socket
import stat
import sys
from collections.abc import Collection, Iterable, Iterator

from trainer.cluster import socket_filter
from trainer.cluster.socket_filter import Network
from trainer.errors import ConfigError

_log = logging.getLogger(__name__)

# What --allow_hosts sets. A Python program sets it itself.
ALLOW_HOSTS_VARIABLE = "TRAINER_ALLOW_HOSTS"
_LOOPBACK = (ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1"))
_EVERYONE = {ipaddress.ip_network("0.0.0.0/0"), ipaddress.ip_network("::/0")}


def parse_networks(text: str) -> list[Network]:
    """Reads a value of --allow_hosts, like `10.1.0.0/16,192.0.2.7,fd00::/64`."""
    try:
        return [_network(part.strip()) for part in text.split(",") if part.strip()]
    except ValueError as error:
        raise ConfigError(
            f"--allow_hosts is {text!r}, but {error}. Give addresses or networks, like "
            "192.0.2.7,10.1.0.0/16."
        ) from None


def _network(text: str) -> Network:
    """Parses a network. An address like ::ffff:192.0.2.7 is IPv4, as its packets are."""
    network = ipaddress.ip_network(text)
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        return ipaddress.IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - 96))
    return network


class Firewall:
    """Admits this machine and the `allowed` networks to a port, and whoever `admit` names."""

    def __init__(self, port: int, allowed: Collection[Network]) -> None:
        self._port = port
        self._always = {*_LOOPBACK, *allowed}
        self._decoy: socket.socket | None = None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Puts the decoy in place. The server must begin to listen in this block, unreachable."""
        if self._always >= _EVERYONE:
            yield
        elif sys.platform != "linux":
            _log.warning("Port %d is open to the network. Block it with a firewall.", self._port)
            yield
        else:
            os.environ["TF_GRPC_REUSE_PORT"] = "true"
            with self._listen() as decoy:
                self._steer(decoy, ())
                yield
                self._check_shared(decoy)
                _fill_queue(decoy)
                self._decoy = decoy.dup()
                # The server cannot be stopped, so not even Python's exit may close the decoy.
                os.dup(decoy.fileno())
            self.admit(())

    def admit(self, addresses: Iterable[str]) -> None:
        """Sets which other addresses may connect from now on. Open connections stay."""
        if self._decoy:
            self._steer(self._decoy, self._always | set(map(_network, addresses)))

    def _listen(self) -> socket.socket:
        """Listens just as gRPC will, since only sockets that are alike can share a port."""
        decoy = socket.socket(socket.AF_INET6 if _has_ipv6() else socket.AF_INET)
        try:
            if decoy.family == socket.AF_INET6:
                decoy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            decoy.bind(("", self._port))
            # Only now, so that the bind cannot have joined another task's port.
            decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            decoy.listen()
        except OSError as error:
            decoy.close()
            raise ConfigError(f"Port {self._port} cannot be used: {error.strerror}.") from None
        return decoy

    def _steer(self, decoy: socket.socket, networks: Collection[Network]) -> None:
        try:
            socket_filter.attach(decoy, networks)
        except OSError as error:
            raise self._failure(
                f"the kernel refused a filter for {len(networks):,} addresses ({error.strerror})"
            ) from None

    def _check_shared(self, decoy: socket.socket) -> None:
        """Refuses a server that does not share the decoy's port, and so is open to everyone."""
        families = list(_listening_families(self._port))
        if len(families) < 2 or set(families) != {decoy.family}:
            raise self._failure("TensorFlow's server does not listen on it as expected")

    def _failure(self, cause: str) -> ConfigError:
        return ConfigError(
            f"Port {self._port} cannot be limited to the job's hosts: {cause}. Give the networks "
            "that hold those hosts, like --allow_hosts=10.1.0.0/16. Behind a firewall of your "
            "own, --allow_hosts=0.0.0.0/0,::/0 admits everyone."
        )


def _has_ipv6() -> bool:
    """Whether gRPC will listen on IPv6, by its own test."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return False
    return True


def _fill_queue(decoy: socket.socket) -> None:
    """Fills the decoy's queue, so that the kernel ignores further attempts to connect to it."""
    decoy.setblocking(False)
    # A task that came early must try again, and not wait here for an answer.
    with contextlib.suppress(BlockingIOError):
        while True:
            decoy.accept()[0].close()
    # This leaves room for two.
    decoy.listen(1)
    for _ in range(2):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", decoy.getsockname()[1]), 1).close()


def _listening_families(port: int) -> Iterator[socket.AddressFamily]:
    """The address family of each of this process's sockets that listens on this TCP port."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            found = socket.socket(fileno=os.dup(descriptor))
        except OSError:
            continue  # closed since the listing
        with found:
            is_ip = found.family in (socket.AF_INET, socket.AF_INET6)
            is_tcp = is_ip and found.type == socket.SOCK_STREAM
            is_ours = is_tcp and found.getsockname()[1] == port
            if is_ours and found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield found.family
