"""Several hosts on one machine: network namespaces on a bridge that leads nowhere else.

    with netns.Network(["a", "b"]) as network:
        subprocess.run([*network.prefix("a"), "hostname"])
        network.cut("b")

Each namespace is held by a process that waits on a pipe from this one. So nothing is written to
/etc or /run, the machine's own network is untouched, and even after SIGKILL nothing is left.
"""

import contextlib
import ctypes
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile

_PROGRAMS = ("ip", "tc", "unshare", "nsenter", "mount")
_DEADLINE_SECS = 60
# The hosts file stays mounted after its name is removed.
_HOST_SETUP = 'hostname "$1" && mount --bind "$2" /etc/hosts'


@functools.cache
def available():
    """Why this machine cannot make hosts, or None when it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    missing = [program for program in _PROGRAMS if not shutil.which(program)]
    if missing:
        return f"network namespaces need {', '.join(missing)} (iproute2 and util-linux)"
    try:
        with Network(["probe"]):
            return None
    except (OSError, RuntimeError) as error:
        return f"network namespaces cannot be made here: {error}"


def enter(name):
    """Moves this process, which must have one thread, to the host `Network.name(host)`."""
    libc = ctypes.CDLL(None, use_errno=True)
    folder = os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(f"{name}/{kind}", "rb") as namespace:
            if libc.setns(namespace.fileno(), 0):
                error = ctypes.get_errno()
                raise OSError(error, os.strerror(error), namespace.name)
    # Joining a mount namespace moves a process to its root.
    os.chdir(folder)


class Network:
    """Hosts that know each other by hostname, and by the further names in `aliases[host]`.

    They share the machine's files and process ids. End what you start in them yourself.
    """

    def __init__(self, hosts, aliases=None):
        self.hosts = list(hosts)
        if len(set(self.hosts)) != len(self.hosts) or len(self.hosts) > 250:
            raise ValueError(f"Give at most 250 different hostnames, not {self.hosts}.")
        self._aliases = aliases or {}
        self._holders = {}
        self._ports = {host: f"port{self._number(host)}" for host in self.hosts}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._switch = stack.enter_context(_holder(["--net"], "true"))
            with tempfile.TemporaryDirectory() as folder:
                for host in self.hosts:
                    path = os.path.join(folder, host)
                    with open(path, "w") as file:
                        file.write(self._hosts_file())
                    holder = _holder(["--net", "--uts", "--mount"], _HOST_SETUP, host, path)
                    self._holders[host] = stack.enter_context(holder)
            self._wire()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def address(self, host):
        return f"10.77.0.{self._number(host)}"

    def name(self, host):
        """The text that `enter` takes. It is good in any process, and unique on the machine."""
        return f"/proc/{self._holders[host]}/ns"

    def prefix(self, host):
        """Arguments that run the command after them on a host, in the same process."""
        return ["nsenter", f"--target={self._holders[host]}", "-n", "-u", "-m", "--wd=.", "--"]

    def cut(self, host):
        """Drops every packet to and from a host. Neither end is told."""
        _batch(self._switch, "ip", [f"link set {self._ports[host]} nomaster"])

    def heal(self, host):
        _batch(self._switch, "ip", [f"link set {self._ports[host]} master switch"])

    def swap(self, first, second):
        """Gives each of two machines the other's address, as when a pod is replaced."""
        for known in (self._holders, self._ports):
            known[first], known[second] = known[second], known[first]
        for host in (first, second):
            self._configure(host)

    def ip(self, host, *commands):
        """Runs commands of `ip` on a host, as to give it further addresses or routes."""
        _batch(self._holders[host], "ip", commands)

    def set_names(self, host, addresses):
        """Replaces what a host knows of names with this dict of their addresses."""
        lines = [f"{address} {name}\n" for name, address in addresses.items()]
        with open(f"/proc/{self._holders[host]}/root/etc/hosts", "w") as file:
            file.writelines(["127.0.0.1 localhost\n", *lines])

    def connects(self, host, target, port, secs=0.5):
        """Whether a host's attempt to connect to a port is answered."""
        script = f"import socket; socket.create_connection(({target!r}, {port}), {secs})"
        command = [*self.prefix(host), sys.executable, "-I", "-S", "-c", script]
        return not subprocess.run(command, capture_output=True, timeout=_DEADLINE_SECS).returncode

    def shape(self, host, bits_per_second):
        """Limits a host's link to this rate in each direction."""
        # The bucket holds 2 ms of traffic, and at least two of the kernel's largest packets.
        burst = max(int(bits_per_second / 8 / 500), 2**17)
        rule = f"root tbf rate {int(bits_per_second)}bit burst {burst} latency 100ms"
        _batch(self._holders[host], "tc", [f"qdisc replace dev eth0 {rule}"])
        _batch(self._switch, "tc", [f"qdisc replace dev {self._ports[host]} {rule}"])

    def traffic(self, host):
        """The bytes that a host has (sent, received) so far."""
        (link,) = json.loads(_batch(self._holders[host], "ip -json -stats", ["link show eth0"]))
        return link["stats64"]["tx"]["bytes"], link["stats64"]["rx"]["bytes"]

    def _number(self, host):
        return self.hosts.index(host) + 1

    def _mac(self, host):
        return f"02:00:00:00:00:{self._number(host):02x}"

    def _hosts_file(self):
        lines = [" ".join([self.address(h), h, *self._aliases.get(h, ())]) for h in self.hosts]
        return "\n".join(["127.0.0.1 localhost", *lines, ""])

    def _wire(self):
        commands = ["link add switch up type bridge"]
        for host, pid in self._holders.items():
            peer = f"name eth0 netns {pid}"
            commands.append(f"link add {self._ports[host]} type veth peer {peer}")
            commands.append(f"link set {self._ports[host]} master switch up")
        _batch(self._switch, "ip", commands)
        for host in self.hosts:
            self._configure(host)

    def _configure(self, host):
        commands = ["link set lo up", "address flush dev eth0"]
        commands.append(f"link set eth0 address {self._mac(host)} up")
        commands.append(f"address add {self.address(host)}/24 dev eth0")
        # With fixed neighbours, no failed ARP request turns a cut into "no route to host".
        commands += [
            f"neighbour replace {self.address(other)} lladdr {self._mac(other)} dev eth0"
            for other in self.hosts
            if other != host
        ]
        _batch(self._holders[host], "ip", commands)


@contextlib.contextmanager
def _holder(kinds, setup, *arguments):
    """Gives the id of a process that has made new namespaces and run `setup` in them."""
    script = f"{setup} && echo ready && read line"
    with subprocess.Popen(
        ["unshare", *kinds, "sh", "-c", script, "sh", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            answer = process.stdout.readline().strip()
            if answer != "ready":
                raise RuntimeError(answer)
            yield process.pid
        finally:
            process.kill()


def _batch(pid, program, commands):
    done = subprocess.run(
        ["nsenter", f"--target={pid}", "--net", *program.split(), "-batch", "-"],
        input="\n".join([*commands, ""]),
        capture_output=True,
        text=True,
        timeout=_DEADLINE_SECS,
    )
    if done.returncode:
        raise RuntimeError(f"{program} failed on {commands}: {done.stderr.strip()}")
    return done.stdout
