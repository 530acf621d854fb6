"""`Trainer`: validates its settings, picks this task's role, and assembles it."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from trainer import checks, server, storage
from trainer import hooks as hook_support
from trainer.checkpoints.catalog import Catalog
from trainer.cluster import TaskSpec, Topology, device_of
from trainer.coordination.member import Member
from trainer.devices import Devices
from trainer.errors import ConfigError, TrainerError
from trainer.evaluation.reviewer import Reviewer
from trainer.export import export_model
from trainer.optimizers import Adam, _Optimizer
from trainer.pipeline.plan import Goal
from trainer.quiet import quiet_tensorflow
from trainer.reporting.progress import log_to_stderr
from trainer.result import Result
from trainer.roles import evaluator, ps
from trainer.roles.attempts import Runtime
from trainer.roles.evaluations import EVALUATOR
from trainer.roles.master import Master
from trainer.roles.worker import Worker
from trainer.run_dir import RunDir
from trainer.sessions import LOOPS
from trainer.settings import Invocation, Settings
from trainer.updates.choice import choose
from trainer.variables.inventory import Inventory
from trainer.warm_start import WarmStart

_log = logging.getLogger(__name__)


class Trainer:
    """One task of a training job. With no `cluster`, it is the whole job.

    The constructor only validates. docs/configuration.md describes every keyword.
    """

    def __init__(
        self,
        cluster: Any,
        task: TaskSpec,
        train_dir: str | os.PathLike[str],
        *,
        model: Any = None,
        train_data: Any = None,
        eval_data: Any = None,
        optimizer: Any = None,
        batch_size: int = 128,
        epochs: int | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        mode: str | None = None,
        loop: str = "monitored",
        devices: Devices | None = None,
        towers: int | None = None,
        accumulation_steps: int = 1,
        transfer_dtype: str | None = None,
        hooks: Sequence[Any] = (),
        checkpoint_steps: int | None = None,
        checkpoint_secs: float | None = 60,
        keep_checkpoints: int = 5,
        eval_steps: int | None = None,
        eval_secs: float | None = None,
        keep_best: str | None = None,
        summary_steps: int = 100,
        trace_steps: Sequence[int] = (),
        warm_start: WarmStart | str | None = None,
        freeze: str | Sequence[str] = (),
        synthetic_input: bool = False,
        export: bool = True,
        startup_timeout_secs: float = 300,
        peer_timeout_secs: float = 15,
    ) -> None:
        self._topology = topology = Topology(cluster, task)
        self.cluster = tf.train.ClusterSpec(cluster) if isinstance(cluster, dict) else cluster
        self.task = topology.task
        self.is_master = topology.is_master
        self.train_dir = checks.path("train_dir", train_dir)
        storage.check_scheme(self.train_dir)
        mode, self._rule = choose(mode, topology)
        if self.task.type != "ps":
            checks.instance("Trainer.model", model, ("forward", "loss"), "MLP")
            checks.instance("Trainer.train_data", train_data, ("__len__", "read"), "DigitsSource")
        if eval_data is not None:
            checks.instance("Trainer.eval_data", eval_data, ("__len__", "read"), "DigitsSource")
        if isinstance(warm_start, str | os.PathLike):
            warm_start = WarmStart(warm_start)
        if transfer_dtype is not None:
            checks.choice("Trainer.transfer_dtype", transfer_dtype, ("bfloat16", "float16"))
        max_steps = checks.optional_whole("Trainer.max_steps", max_steps)
        epochs = checks.optional_whole("Trainer.epochs", epochs)
        self._settings = Settings(
            model=model,
            train_data=train_data,
            eval_data=eval_data,
            optimizer=checks.of_class("Trainer.optimizer", optimizer, _Optimizer, "SGD") or Adam(),
            batch_size=checks.whole("Trainer.batch_size", batch_size),
            goal=Goal(max_steps=max_steps, epochs=epochs or (None if max_steps else 1)),
            seed=checks.whole("Trainer.seed", seed, 0),
            mode=mode,
            loop=checks.choice("Trainer.loop", loop, list(LOOPS)),
            hooks=hook_support.checked(hooks),
            checkpoint_steps=checks.optional_whole("Trainer.checkpoint_steps", checkpoint_steps),
            checkpoint_secs=checks.optional_positive("Trainer.checkpoint_secs", checkpoint_secs),
            keep_checkpoints=checks.whole("Trainer.keep_checkpoints", keep_checkpoints),
            eval_steps=checks.optional_whole("Trainer.eval_steps", eval_steps),
            eval_secs=checks.optional_positive("Trainer.eval_secs", eval_secs),
            keep_best=(
                None
                if keep_best is None
                else hook_support.Criterion("Trainer.keep_best", keep_best)
            ),
            summary_steps=checks.whole("Trainer.summary_steps", summary_steps),
            trace_steps=[
                checks.whole("A step in Trainer.trace_steps", step)
                for step in checks.listed("Trainer.trace_steps", trace_steps)
            ],
            accumulation_steps=checks.whole("Trainer.accumulation_steps", accumulation_steps),
            warm_start=checks.of_class("Trainer.warm_start", warm_start, WarmStart, "WarmStart"),
            freeze=checks.patterns("Trainer.freeze", freeze),
            transfer_dtype=transfer_dtype and tf.as_dtype(transfer_dtype),
            synthetic_input=checks.boolean("Trainer.synthetic_input", synthetic_input),
            export=checks.boolean("Trainer.export", export),
            startup_timeout_secs=checks.positive(
                "Trainer.startup_timeout_secs", startup_timeout_secs
            ),
            peer_timeout_secs=checks.number("Trainer.peer_timeout_secs", peer_timeout_secs, 1),
        )
        self._check_evaluation_has_data()
        self._devices = checks.of_class("Trainer.devices", devices, Devices, "Devices") or Devices()
        self._towers = checks.optional_whole("Trainer.towers", towers)
        self.config = self._devices._config(self.task.type, topology.local_tasks())
        if self._towers and self._towers > 1 and self.task in topology.workers:
            self.config.device_count.setdefault("CPU", self._towers)
        if self.task in topology.workers:
            self._rule.configure(self.config, topology)

    def run(self) -> Result:
        """Plays this task's part until the job is finished."""
        return self._run(Invocation())

    def evaluate(self, checkpoint: str | int = "latest") -> dict[str, float]:
        """Scores a checkpoint ("latest", "best" or a step) on the whole evaluation set."""
        run_dir = RunDir(self.train_dir)
        run_dir.require_record()
        with quiet_tensorflow():
            catalog = Catalog(run_dir.path, self.config)
            chosen = catalog.choose(checkpoint)
            reviewer = Reviewer(self._settings, run_dir, catalog)
            try:
                return {"step": chosen.position.step, **reviewer.score(chosen, lambda: None)}
            finally:
                reviewer.close()

    def export(self, checkpoint: str | int = "latest") -> str:
        """Writes a checkpoint ("latest", "best" or a step) as a SavedModel. Returns its folder."""
        run_dir, settings = RunDir(self.train_dir), self._settings
        schema = run_dir.require_record().schema
        with quiet_tensorflow():
            chosen = Catalog(run_dir.path, self.config).choose(checkpoint)
            chosen.check_fits(Inventory(settings.model, schema, settings.seed).specs)
            return export_model(
                model=settings.model,
                schema=schema,
                checkpoint=chosen.prefix,
                train_dir=run_dir.path,
                seed=settings.seed,
            )

    def _run(self, invocation: Invocation) -> Result:
        log_to_stderr()
        topology, run_dir = self._topology, RunDir(self.train_dir)
        member = Member(topology, self._settings, run_dir, invocation)
        if self.task in topology.workers:
            probed = self._rule.needs(topology)
        else:
            probed = [topology.master] * (self.task.type == "ps")
        followed = [*topology.workers[1:], EVALUATOR] if self.is_master else [topology.master]
        with quiet_tensorflow(), member.present(probed, followed):
            if not self.is_master and member.verdicts.finished_step() is not None:
                _log.info("The job is already finished, so %s has nothing to do.", self.task)
            else:
                self._play(member)
        result = run_dir.result()
        if result is None:
            raise TrainerError(f"The job finished, but {run_dir.join('result.json')} is gone.")
        return result

    def _play(self, member: Member) -> None:
        topology = self._topology
        serves = topology.is_distributed and self.task.type != "evaluator"
        prefix = device_of(self.task) if serves else ""
        towers = [prefix + device for device in self._tower_devices()]
        target = server.start(topology, self.config) if serves else ""
        member.heartbeat.announce(serving=True)
        runtime = Runtime(self._rule, self.config, target, prefix + "/device:CPU:0", towers)
        if self.is_master:
            Master(member, runtime).run()
        elif self.task.type == "ps":
            ps.serve(member)
        elif self.task.type == "evaluator":
            evaluator.follow(member, runtime)
        else:
            Worker(member, runtime).run()

    def _tower_devices(self) -> list[str]:
        gpus = self._devices._count_gpus(self.task.type, self.config)
        kind, count = ("GPU", gpus) if gpus else ("CPU", self.config.device_count.get("CPU", 1))
        towers = self._towers or max(gpus, 1)
        if towers > count and self.task in self._topology.workers:
            raise ConfigError(
                f"Trainer.towers is {towers}, but this task has {count} {kind} devices. Lower it, "
                "or give the task more."
            )
        return [f"/device:{kind}:{index}" for index in range(towers)]

    def _check_evaluation_has_data(self) -> None:
        settings = self._settings
        users = {
            "Trainer.eval_steps": settings.eval_steps,
            "Trainer.eval_secs": settings.eval_secs,
            "Trainer.keep_best": settings.keep_best,
            "EarlyStopping": any(isinstance(h, hook_support.EarlyStopping) for h in settings.hooks),
            "The evaluator": self.task.type == "evaluator",
        }
        for name, is_used in users.items():
            if is_used and settings.eval_data is None and self.task.type != "ps":
                raise ConfigError(f"{name} needs an evaluation set. Set Trainer.eval_data.")
