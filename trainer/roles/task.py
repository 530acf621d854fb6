"""Brings one task into its job, and hands it to its role."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping

from trainer.base.graphs import ConfigProto
from trainer.base.quiet import quiet_tensorflow
from trainer.cluster import gpus, server
from trainer.cluster.restarts import GPU_SHARERS_VARIABLE
from trainer.cluster.topology import EVALUATOR, Topology, device_of
from trainer.coordination.heartbeat import Terms
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError, PeerLost, TrainerError
from trainer.result import Result
from trainer.roles import evaluator, ps
from trainer.roles.extension import Extension
from trainer.roles.master import Master
from trainer.roles.runtime import Runtime
from trainer.roles.worker import Worker
from trainer.run.directory import RunDir
from trainer.run.progress import log_to_stderr
from trainer.run.settings import Invocation, Settings
from trainer.sources.growing import calling
from trainer.storage import STALE_SECS, pauses
from trainer.updates.modes import Mode

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TaskRunner:
    """One task of a job, with its validated settings."""

    topology: Topology
    settings: Settings
    mode: Mode
    config: ConfigProto
    run_dir: RunDir
    extension: Extension | None = None

    def run(self, invocation: Invocation) -> None:
        """Plays this task's part. On the master, it raises Held in the end if a gate has acted."""
        log_to_stderr()
        topology, task = self.topology, self.topology.task
        terms = Terms(
            listed=tuple(map(str, [*topology.workers, *topology.ps])),
            required=tuple(map(str, self.mode.needs())),
            takes_new_workers=self.mode.takes_new_workers,
            min_workers=self.mode.min_workers,
        )
        own_terms = terms if topology.is_master else Terms()
        presence = TaskPresence(topology, self.settings, self.run_dir, invocation, own_terms)
        probed = self.mode.needs() if task in topology.workers else []
        if task.type == "ps":
            probed = [topology.master]
        followed = [*topology.workers[1:], EVALUATOR] if topology.is_master else [topology.master]
        quiet = contextlib.nullcontext() if self.extension else quiet_tensorflow()
        with quiet, presence.present(probed, followed):
            if not topology.is_master:
                presence.job_status.doubt_finish(self._listing)
            if not topology.is_master and presence.job_status.finished_step() is not None:
                _log.info("The job is already finished, so %s has nothing to do.", task)
            else:
                self._play(presence)

    def result(self) -> Result:
        """Reads the result of the job, once it is finished."""
        result = next(filter(None, (self.run_dir.result() for _ in pauses(STALE_SECS))), None)
        if result is None:
            raise TrainerError(f"The job finished, but {self.run_dir.result_file.path} is gone.")
        return result

    def claim_devices(self, environ: Mapping[str, str] | None = None) -> list[str]:
        """Returns the devices to compute on. Call it before any other use of TensorFlow."""
        task, workers = self.topology.task, self.topology.workers
        sharers = (environ or {}).get(GPU_SHARERS_VARIABLE)
        if sharers and task in workers:
            gpus.deal(self.config, workers.index(task), int(sharers))
        self.settings.devices.check_threads()
        found = gpus.claim(self.config, required=self.settings.devices.requires_gpu(task.type))
        kind, count = ("GPU", found) if found else ("CPU", self.config.device_count.get("CPU", 1))
        towers = (self.settings.towers or max(found, 1)) if task in workers else 1
        if towers > count:
            raise ConfigError(
                f"Trainer.towers is {towers}, but this task has {count} {kind} devices. Lower it, "
                "or give the task more."
            )
        return [f"/device:{kind}:{index}" for index in range(towers)]

    def _listing(self) -> str | None:
        """A digest of the data. None where this task cannot see it, as a ps need not."""
        source = self.settings.growing_source()
        try:
            with calling(source, "listing"):
                return source.listing()
        except TrainerError:
            return None

    def _play(self, presence: TaskPresence) -> None:
        topology, task = self.topology, self.topology.task
        serves = topology.is_distributed and task != EVALUATOR
        prefix = device_of(task) if serves else ""
        towers = [prefix + device for device in self.claim_devices(presence.invocation.environ)]
        target = self._start_server(presence) if serves else ""
        presence.heartbeat.announce(serving=True)
        config = server.session_config(topology, self.config)
        runtime = Runtime(
            self.mode, config, target, prefix + "/device:CPU:0", towers, self.extension
        )
        if topology.is_master:
            Master(presence, runtime).run()
        elif task.type == "ps":
            ps.serve(presence)
        elif task == EVALUATOR:
            evaluator.follow(presence, runtime)
        else:
            Worker(presence, runtime).run()

    def _start_server(self, presence: TaskPresence) -> str:
        """Opens this task's port to the job's other tasks, and returns its session target."""
        try:
            started = server.start(self.topology, self.config)
        except ConfigError as error:
            beat = presence.heartbeat.beat
            # The frozen process whose place this one has taken may have the port.
            raise (PeerLost(str(error)) if beat.restarts and not beat.has_lock else error) from None
        presence.admit_peers(started.firewall)
        return str(started.server.target)
