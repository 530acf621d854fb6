"""Limits who can connect to a task's port.

TensorFlow's server listens on every interface whatever its address, has no authentication, and
does not hand out its sockets. So they are found among this process's descriptors.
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
    """A dual-stack socket writes IPv4 as ::ffff:192.0.2.7, but its packets are plain IPv4."""
    network = ipaddress.ip_network(text)
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        return ipaddress.IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - 96))
    return network


class Firewall:
    """Guards a port on which this process listens, and has not yet begun to serve.

    It always admits this machine and the `allowed` networks, and at first nobody else.
    """

    def __init__(self, port: int, allowed: Collection[Network]) -> None:
        self._port = port
        self._always = {*_LOOPBACK, *allowed}
        self._listeners: list[socket.socket] = []
        if self._always >= _EVERYONE:
            return
        if sys.platform != "linux":
            _log.warning("Port %d is open to the network. Block it with a firewall.", port)
            return
        self._listeners = [each.dup() for each in _sockets_on(port) if _is_listening(each)]
        if not self._listeners:
            raise self._failure("its socket is not in /proc/self/fd")
        self.admit(())
        self._end_early_connections()

    def admit(self, addresses: Iterable[str]) -> None:
        """Sets which other addresses may connect from now on. Open connections stay."""
        networks = self._always | set(map(_network, addresses))
        for listener in self._listeners:
            try:
                socket_filter.attach(listener, networks)
            except OSError as error:
                raise self._failure(
                    f"the kernel refused a filter for {len(networks):,} addresses "
                    f"({error.strerror}), as it does one that is too long"
                ) from None

    def _end_early_connections(self) -> None:
        """Ends those made before the filter was on. A task of the job will connect again."""
        for listener in self._listeners:
            listener.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    listener.accept()[0].close()
        for connection in _sockets_on(self._port):
            with contextlib.suppress(OSError):
                if not _is_listening(connection) and connection.getpeername():
                    connection.shutdown(socket.SHUT_RDWR)
                    # What had already arrived could still be read.
                    while connection.recv(1 << 16):
                        pass

    def _failure(self, cause: str) -> ConfigError:
        return ConfigError(
            f"Port {self._port} cannot be limited to the job's hosts: {cause}. Give the networks "
            "that hold those hosts, like --allow_hosts=10.1.0.0/16. Behind a firewall of your "
            "own, --allow_hosts=0.0.0.0/0,::/0 admits everyone."
        )


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """A passing copy of each of this process's TCP sockets that has this local port."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            found = socket.socket(fileno=os.dup(descriptor))
        except OSError:
            continue  # closed since the listing
        with found:
            is_ip = found.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and found.type == socket.SOCK_STREAM and found.getsockname()[1] == port:
                yield found


def _is_listening(found: socket.socket) -> bool:
    return bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
