"""The socket filter and the firewall, on real sockets that use only the loopback device."""

import contextlib
import ipaddress
import random
import select
import socket
import sys

import pytest

from trainer.cluster import socket_filter
from trainer.cluster.firewall import Firewall, parse_networks
from trainer.errors import ConfigError
from trainer.launchers.children import reserve_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="socket filters are Linux's")
IP_FREEBIND = 15
LOOPBACK = {4: (socket.AF_INET, "127.0.0.1"), 6: (socket.AF_INET6, "::1")}


def admitted(networks, sources):
    """The sources whose datagram is given to the second of two dual-stack sockets."""
    with contextlib.ExitStack() as stack:
        port, receivers = 0, []
        for _ in range(2):
            receivers.append(stack.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)))
            receivers[-1].setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            receivers[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            receivers[-1].bind(("::", port))
            port = receivers[-1].getsockname()[1]
        socket_filter.attach(receivers[0], networks)
        found = set()
        for source in sources:
            family, target = LOOPBACK[source.version]
            with socket.socket(family, socket.SOCK_DGRAM) as sender:
                sender.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
                sender.bind((str(source), 0))
                sender.sendto(b"x", (target, port))
            (chosen,), _, _ = select.select(receivers, [], [], 30)
            chosen.recv(1)
            if chosen is receivers[1]:
                found.add(source)
        return found


def scattered(choose, base, count, host_bits):
    base = ipaddress.ip_network(base)
    return [
        ipaddress.ip_network(base[choose.getrandbits(choose.choice(host_bits))])
        for _ in range(count)
    ]


@pytest.mark.parametrize(("ipv4", "ipv6"), [(0, 0), (3, 3), (30, 30), (600, 0), (0, 70)])
def test_exactly_the_listed_networks_pass(ipv4, ipv6):
    choose = random.Random(ipv4 + ipv6)
    hosts = scattered(choose, "127.64.0.0/10", ipv4, [10, 22])
    hosts += scattered(choose, "fd00::/8", ipv6, [8, 40, 64, 70, 120])
    networks = [
        host.supernet(choose.choice([0, 0, 0, 1, 5, 33 if host.version == 6 else 7]))
        for host in hosts
    ]
    edges = [(network[0] - 1, network[0], network[-1], network[-1] + 1) for network in networks]
    sources = {*sum(edges, ()), ipaddress.ip_address("127.0.0.2"), ipaddress.ip_address("::1")}
    # IPv6 addresses with the bits of a listed IPv4 one.
    sources |= {ipaddress.IPv6Address(host[0].packed * 4) for host in hosts[: min(ipv4, 3)]}
    expected = {source for source in sources if any(source in each for each in networks)}
    assert admitted(networks, sources) == expected


def test_one_family_can_be_open_while_the_other_is_not():
    sources = [ipaddress.ip_address(text) for text in ("127.9.9.9", "fd00::9")]
    assert admitted(parse_networks("0.0.0.0/0"), sources) == {sources[0]}
    assert admitted(parse_networks("::/0"), sources) == {sources[1]}
    assert admitted(parse_networks(" ::ffff:127.9.9.0/120, "), sources) == {sources[0]}


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("TF_GRPC_REUSE_PORT", "false")
    with reserve_port() as holder:
        yield holder.getsockname()[1]


def listen_as_grpc_does(port):
    return socket.create_server(
        ("::", port), family=socket.AF_INET6, reuse_port=True, dualstack_ipv6=True
    )


def test_no_connection_reaches_the_server_before_the_firewall_is_up(port):
    with contextlib.ExitStack() as stack:
        with Firewall(port, []).guarding():
            server = stack.enter_context(listen_as_grpc_does(port))
            early = [socket.create_connection(("127.0.0.1", port), 30) for _ in range(20)]
        for connection in map(stack.enter_context, early):
            assert connection.recv(1) == b""
        late = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
        assert stack.enter_context(server.accept()[0]).getpeername()[1] == late.getsockname()[1]


def test_a_server_that_the_filter_would_not_cover_is_refused(port):
    refused = pytest.raises(ConfigError, match="does not listen on it as expected")
    with contextlib.ExitStack() as stack, refused, Firewall(port, []).guarding():
        stack.enter_context(socket.create_server(("", port), reuse_port=True))


@pytest.mark.parametrize("allowed", ["", "10.1.0.0/16"])
def test_too_many_scattered_hosts_are_refused_unless_a_network_holds_them(port, allowed):
    firewall, first = Firewall(port, parse_networks(allowed)), ipaddress.ip_address("10.1.0.0")
    with contextlib.ExitStack() as stack:
        with firewall.guarding():
            stack.enter_context(listen_as_grpc_does(port))
        firewall.admit(str(first + number) for number in range(1, 5000))
        if not allowed:
            stack.enter_context(pytest.raises(ConfigError, match=r"5,002 addr.*--allow_hosts"))
        firewall.admit(str(first + 2 * number) for number in range(5000))
