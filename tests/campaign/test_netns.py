"""The hosts that the fault and launch tests run on are really separate."""

import contextlib
import subprocess
import sys

import psutil
import pytest

from tests.support import netns
from tests.support.harness import ROOT

SERVER = """
import socket
with socket.create_server(("", 7000)) as server:
    print(flush=True)
    while True:
        with server.accept()[0] as peer:
            peer.sendall(bytes(100_000))
"""
CLIENT = """
import socket, sys
try:
    with socket.create_connection((sys.argv[1], 7000), timeout=float(sys.argv[2])) as peer:
        print(len(peer.makefile("rb").read()))
except OSError as error:
    print(type(error).__name__)
"""
JOIN = """
import os, socket, sys
from tests.support import netns
netns.enter(sys.argv[1])
print(socket.gethostname(), socket.gethostbyname("b.example"), os.getcwd())
"""


@pytest.fixture
def network():
    if reason := netns.available():
        pytest.skip(reason)
    with netns.Network(["a", "b"], aliases={"b": ["b.example"]}) as network:
        yield network


def output(*command, cwd=ROOT):
    return subprocess.check_output(command, text=True, cwd=cwd, timeout=60).strip()


@contextlib.contextmanager
def serving(network, host):
    command = [*network.prefix(host), sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield
        finally:
            server.kill()


def test_a_link_can_be_counted_cut_healed_and_shaped(network):
    def fetch(name, patience=30):
        return output(*network.prefix("a"), sys.executable, "-c", CLIENT, name, str(patience))

    with serving(network, "b"):
        assert fetch("b.example") == "100000"
        assert fetch("localhost") == "ConnectionRefusedError"
        sent, received = network.traffic("b")
        assert received < 100_000 < sent
        network.cut("b")
        assert fetch("b", patience=0.3) == "TimeoutError"
        network.heal("b")
        network.shape("b", 1e9)
        assert fetch("b") == "100000"
        assert "rate 1Gbit" in output(*network.prefix("b"), "tc", "qdisc")


def test_both_ways_in_give_the_hosts_names_and_keep_the_folder(network, tmp_path):
    joined = output(sys.executable, "-c", JOIN, network.name("a"))
    assert joined == f"a {network.address('b')} {ROOT}"
    started = output(*network.prefix("b"), "sh", "-c", "hostname; /bin/pwd", cwd=tmp_path)
    assert started.split() == ["b", str(tmp_path)]


def test_nothing_outlives_a_killed_owner(network):
    script = (
        "from tests.support import netns\nwith netns.Network(['a']):\n print(flush=True)\n input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as owner:
        owner.stdout.readline()
        holders = psutil.Process(owner.pid).children()
        owner.kill()
    assert len(holders) == 2
    _, left = psutil.wait_procs(holders, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)
