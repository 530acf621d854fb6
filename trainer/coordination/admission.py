"""Decides which hosts a task's port admits, for as long as the task runs.

A host is the job's if a name in the cluster resolves to it, or if a live task has announced it.
Names alone would not do: a look-up may lag behind a task that was replaced, and a host with several
addresses may connect from another than its name's. So each task announces in its heartbeat the
addresses that it connects from. The master gathers them in its own, so that no other task has to
read every heartbeat. That is also how a new worker gets in, which no other task's cluster names.
"""

import contextlib
import socket
import threading

from trainer.cluster.firewall import Firewall
from trainer.cluster.topology import Topology, is_loopback, split_address
from trainer.coordination.heartbeat import Heartbeat, period_secs
from trainer.coordination.peers import Peers
from trainer.errors import ConfigError, StorageOutage
from trainer.run.directory import RunDir

# These bound what one task asks of the name servers.
_LEAST_LOOKUP_PAUSE_SECS = 1.0
_LOOKUPS_A_SECOND = 10


class Admission:
    """Keeps a firewall up to date, from one thread for names and one for heartbeats."""

    def __init__(
        self,
        firewall: Firewall,
        topology: Topology,
        run_dir: RunDir,
        heartbeat: Heartbeat,
        patience: float,
    ) -> None:
        self._firewall = firewall
        self._topology = topology
        self._heartbeat = heartbeat
        self._period_secs = period_secs(run_dir)
        # The master and the ps tasks come first, since every task needs them.
        tasks = [topology.master, *topology.ps, *topology.workers[1:]]
        addresses = filter(None, map(topology.addresses.get, tasks))
        self._hosts = list(dict.fromkeys(split_address(address)[0] for address in addresses))
        followed = tasks[1:] if topology.is_master else tasks[:1]
        self._peers = Peers(
            topology, run_dir, patience, (), followed, finds_workers=topology.is_master
        )
        # By host: what its name resolves to, and this task's addresses on the way there.
        self._resolved = {host: frozenset[str]() for host in self._hosts}
        self._sources = dict(self._resolved)
        self._announced: set[str] = set()
        self._failure: ConfigError | None = None
        self._lock = threading.Lock()
        self._changed, self._closed = threading.Event(), threading.Event()
        if not all(map(is_loopback, self._hosts)):
            for work in (self._look_up_names, self._update_firewall):
                threading.Thread(target=work, name="admission", daemon=True).start()

    def check(self) -> None:
        """Raises if the firewall could not take the job's hosts."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Admits nobody any more. In a Python program, the server outlives the job."""
        with self._lock:
            self._closed.set()
            self._firewall.admit(())

    def _look_up_names(self) -> None:
        while not self._closed.is_set():
            for host in self._hosts:
                resolved = _resolve(host)
                sources = frozenset(filter(None, map(_source_towards, resolved)))
                # While a name fails to resolve, gRPC may go on with the address that it had.
                sources = sources or self._sources[host]
                if (resolved, sources) != (self._resolved[host], self._sources[host]):
                    self._resolved[host], self._sources[host] = resolved, sources
                    self._changed.set()
            self._closed.wait(max(len(self._hosts) / _LOOKUPS_A_SECOND, _LEAST_LOOKUP_PAUSE_SECS))

    def _update_firewall(self) -> None:
        admitted: set[str] = set()
        while not self._closed.is_set():
            self._changed.clear()
            # While the storage is away, nobody comes or goes.
            with contextlib.suppress(OSError, StorageOutage):
                self._exchange_addresses()
            wanted = self._announced.union(*self._resolved.values(), *self._sources.values())
            with self._lock:
                if wanted != admitted and not self._closed.is_set():
                    admitted = wanted
                    try:
                        self._firewall.admit(wanted)
                    except ConfigError as error:
                        self._failure = error
            self._changed.wait(self._period_secs)

    def _exchange_addresses(self) -> None:
        """Announces this task's addresses, and reads those of the others."""
        own = set[str]().union(*self._sources.values())
        self._heartbeat.note(addresses=tuple(sorted(own)))
        self._peers.refresh()
        beats = list(filter(None, map(self._peers.beat, self._peers.tasks)))
        if self._topology.is_master:
            self._announced = own.union(*(beat.addresses for beat in beats))
            self._heartbeat.note(job_addresses=tuple(sorted(self._announced)))
        elif beats:
            # While the master is away, its last word stands.
            self._announced = set(beats[0].job_addresses)


def _resolve(host: str) -> frozenset[str]:
    """A host's addresses. It has none while its name is unknown, as a pod's is at first."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return frozenset()
    return frozenset(str(address[0]) for *_, address in found)


def _source_towards(address: str) -> str | None:
    """The address that this machine's packets to another carry. Finding out sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    except OSError:
        return None
