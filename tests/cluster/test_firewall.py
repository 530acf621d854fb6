"""The socket filter and the firewall, on real sockets that use only the loopback device."""

import contextlib
import ipaddress
import random
import socket
import sys

import pytest

from trainer.cluster import socket_filter
from trainer.cluster.firewall import Firewall, parse_networks
from trainer.errors import ConfigError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="socket filters are Linux's")
IP_FREEBIND = 15
ALWAYS = ipaddress.ip_address("127.0.0.1")


def admitted(networks, sources):
    """The sources whose datagram passes the filter of a dual-stack socket."""
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as receiver:
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        receiver.bind(("::", 0))
        receiver.settimeout(30)
        socket_filter.attach(receiver, [*networks, ipaddress.ip_network(ALWAYS)])

        def send(source, text):
            family, target = {4: (socket.AF_INET, "127.0.0.1"), 6: (socket.AF_INET6, "::1")}[
                source.version
            ]
            with socket.socket(family, socket.SOCK_DGRAM) as sender:
                sender.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, 1)
                sender.bind((str(source), 0))
                sender.sendto(text, (target, receiver.getsockname()[1]))

        found = set()
        for source in sources:
            send(source, str(source).encode())
            send(ALWAYS, b"end")
            while (text := receiver.recv(100)) != b"end":
                found.add(ipaddress.ip_address(text.decode()))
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
    # The same bits as an IPv4 source that is admitted.
    sources.add(ipaddress.ip_address("7f00:1::7f00:1"))
    expected = {source for source in sources if any(source in each for each in networks)}
    assert admitted(networks, sources) == expected


def test_one_family_can_be_open_while_the_other_is_not():
    sources = [ipaddress.ip_address(text) for text in ("127.9.9.9", "fd00::9")]
    assert admitted(parse_networks("0.0.0.0/0"), sources) == {sources[0]}
    assert admitted(parse_networks("::/0"), sources) == {sources[1]}
    assert admitted(parse_networks(" ::ffff:127.9.9.0/120, "), sources) == {sources[0]}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as opened:
        yield opened


def test_connections_from_before_the_filter_are_ended_with_what_they_sent(listener):
    with contextlib.ExitStack() as stack:
        address = listener.getsockname()
        clients = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(2)]
        accepted = stack.enter_context(listener.accept()[0])
        clients[0].sendall(b"request")
        accepted.recv(1, socket.MSG_PEEK)
        Firewall(address[1], [])
        assert [each.recv(100) for each in (accepted, *clients)] == [b""] * 3
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_too_many_scattered_hosts_are_refused_until_a_network_holds_them(listener):
    port, first = listener.getsockname()[1], ipaddress.ip_address("10.1.0.0")
    firewall = Firewall(port, [])
    firewall.admit(str(first + number) for number in range(1, 5000))
    apart = [str(first + 2 * number) for number in range(5000)]
    with pytest.raises(ConfigError, match=r"5,002 addresses.*--allow_hosts"):
        firewall.admit(apart)
    Firewall(port, parse_networks("10.1.0.0/16")).admit(apart)
