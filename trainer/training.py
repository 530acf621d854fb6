"""`Trainer`: validates its settings, and runs this task's role."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal, cast

import tensorflow as tf

from trainer import storage
from trainer.base import checks, memory
from trainer.base.criterion import Criterion
from trainer.checkpoints.schedule import Cadence
from trainer.cluster.topology import Cluster, TaskSpec, Topology
from trainer.devices import Devices
from trainer.errors import ConfigError, Held
from trainer.gates import Gate
from trainer.hooks import Hook
from trainer.loop.sessions import LOOPS
from trainer.model import ModelLike
from trainer.optimizers import Optimizer
from trainer.pipeline.plan import Goal
from trainer.result import Result
from trainer.roles import on_demand
from trainer.roles.task import TaskRunner
from trainer.run.hook_checks import sort_hooks
from trainer.run.migrations import open_run
from trainer.run.plateau import FIXED_EPOCHS, MOST_EPOCHS, Plateau
from trainer.run.settings import EXPORT_SECS, Invocation, Settings
from trainer.sources.base import SourceLike
from trainer.sources.growing import GrowingSource
from trainer.tracing.foreign_optimizers import as_optimizer
from trainer.updates.modes import choose
from trainer.warm_start import WarmStart


class Trainer:
    """One task of a training job. With no `cluster`, it is the whole job.

    The constructor only validates. docs/configuration.md describes every keyword.
    """

    def __init__(
        self,
        cluster: Cluster | None,
        task: TaskSpec,
        train_dir: str | os.PathLike[str],
        *,
        model: ModelLike | None = None,
        train_data: SourceLike | GrowingSource | None = None,
        eval_data: SourceLike | None = None,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        batch_size: int = 128,
        epochs: int | None = None,
        max_steps: int | None = None,
        patience: int | None = None,
        follow_secs: float | None = None,
        evaluate_parts: bool = False,
        accept_parts: str | Sequence[str] = (),
        accept_changes: bool = False,
        part_gate: Gate | None = None,
        export_gate: Gate | None = None,
        seed: int = 0,
        mode: str | None = None,
        min_workers: int | None = None,
        loop: str = "monitored",
        devices: Devices | None = None,
        towers: int | None = None,
        accumulation_steps: int = 1,
        transfer_dtype: str | None = None,
        compute_dtype: str | None = None,
        steps_in_flight: int = 1,
        hooks: Sequence[Hook | tf.compat.v1.train.SessionRunHook] | None = None,
        checkpoint_steps: int | None = None,
        checkpoint_secs: float | Literal["auto"] | None = "auto",
        delta_secs: float | Literal["auto"] | None = "auto",
        keep_checkpoints: int = 5,
        keep_restore_points: int = 7,
        eval_steps: int | None = None,
        eval_secs: float | None = None,
        keep_best: str | None = None,
        slices: str | Sequence[str] = (),
        summary_steps: int = 100,
        trace_steps: Sequence[int] | None = None,
        warm_start: WarmStart | str | os.PathLike[str] | None = None,
        freeze: str | Sequence[str] | None = None,
        synthetic_input: bool = False,
        export: bool = True,
        keep_exports: int | None = None,
        update_secs: float | None = None,
        export_secs: float = EXPORT_SECS,
        startup_timeout_secs: float = 300,
        peer_timeout_secs: float = 15,
    ) -> None:
        memory.use_system_allocator()
        self._topology = topology = Topology(cluster, task)
        if topology.task in topology.workers:
            memory.keep_freed_tensors()
        self.cluster = tf.train.ClusterSpec(cluster) if isinstance(cluster, dict) else cluster
        self.task = topology.task
        self.is_master = topology.is_master
        self.train_dir = checks.path("train_dir", train_dir)
        storage.check_scheme(self.train_dir)
        self._mode = choose(mode, topology, min_workers)
        if self.task.type != "ps":
            checks.instance("Trainer.model", model, ("forward", "loss"), "MLP")
            if not isinstance(train_data, GrowingSource):
                checks.instance(
                    "Trainer.train_data", train_data, ("__len__", "read"), "DigitsSource"
                )
        if eval_data is not None:
            checks.instance("Trainer.eval_data", eval_data, ("__len__", "read"), "DigitsSource")
        if isinstance(warm_start, str | os.PathLike):
            warm_start = WarmStart(warm_start)
        if transfer_dtype is not None:
            checks.choice("Trainer.transfer_dtype", transfer_dtype, ("bfloat16", "float16"))
        if compute_dtype is not None:
            checks.choice("Trainer.compute_dtype", compute_dtype, ("float32", "bfloat16"))
        steps_in_flight = checks.whole("Trainer.steps_in_flight", steps_in_flight)
        if steps_in_flight > 1 and topology.is_distributed and self._mode.is_exact:
            raise ConfigError(
                f"Trainer.steps_in_flight is {steps_in_flight}, and in {self._mode.name!r} each "
                "step needs the one before. Leave it at 1, or use 'async'."
            )
        max_steps = checks.optional_whole("Trainer.max_steps", max_steps, 0)
        epochs = checks.optional_whole("Trainer.epochs", epochs)
        patience = checks.optional_whole("Trainer.patience", patience)
        follow_secs = checks.optional_positive("Trainer.follow_secs", follow_secs)
        update_secs = checks.optional_positive("Trainer.update_secs", update_secs)
        part_epochs, patience = epochs or 1, None if follow_secs else patience
        best = None if keep_best is None else Criterion("Trainer.keep_best", keep_best)
        plateau = None
        if epochs is None and max_steps is None:
            epochs = FIXED_EPOCHS if patience else 1
            if patience and eval_data is not None:
                criterion = best or Criterion("Trainer.keep_best", "loss")
                epochs, plateau = MOST_EPOCHS, Plateau(patience, criterion)
        own_hooks, session_hooks = sort_hooks(() if hooks is None else hooks)
        is_on_s3 = storage.is_on_s3(self.train_dir)
        # Heartbeats on S3 are written, and are read, only every two seconds.
        least_patience = 6 if is_on_s3 else 1
        self._settings = Settings(
            model=cast(ModelLike, model),
            train_data=cast(SourceLike, train_data),
            eval_data=eval_data,
            given_optimizers=None if optimizer is None else _by_pattern(optimizer),
            batch_size=checks.whole("Trainer.batch_size", batch_size),
            goal=Goal(max_steps=max_steps, epochs=epochs),
            part_epochs=part_epochs,
            follow_secs=follow_secs,
            evaluate_parts=checks.boolean("Trainer.evaluate_parts", evaluate_parts),
            accept_parts=checks.names("Trainer.accept_parts", accept_parts),
            accept_changes=checks.boolean("Trainer.accept_changes", accept_changes),
            part_gate=checks.of_class("Trainer.part_gate", part_gate, Gate, "Gate"),
            export_gate=checks.of_class("Trainer.export_gate", export_gate, Gate, "Gate"),
            keep_restore_points=checks.whole("Trainer.keep_restore_points", keep_restore_points, 0),
            seed=checks.whole("Trainer.seed", seed, 0),
            mode=self._mode.name,
            readers=len(topology.workers) // self._mode.workers_a_batch(),
            loop=checks.choice("Trainer.loop", loop, list(LOOPS)),
            devices=checks.of_class("Trainer.devices", devices, Devices, "Devices") or Devices(),
            towers=checks.optional_whole("Trainer.towers", towers),
            hooks=own_hooks,
            session_hooks=session_hooks,
            checkpoint_steps=checks.optional_whole("Trainer.checkpoint_steps", checkpoint_steps),
            cadence=Cadence(checkpoint_secs, delta_secs, has_updates=bool(update_secs)),
            keep_checkpoints=checks.whole("Trainer.keep_checkpoints", keep_checkpoints),
            eval_steps=checks.optional_whole("Trainer.eval_steps", eval_steps),
            eval_secs=checks.optional_positive("Trainer.eval_secs", eval_secs),
            keep_best=best,
            slices=checks.columns("Trainer.slices", slices),
            plateau=plateau,
            summary_steps=checks.whole("Trainer.summary_steps", summary_steps),
            trace_steps=[
                checks.whole("A step in Trainer.trace_steps", step)
                for step in checks.listed(
                    "Trainer.trace_steps", () if trace_steps is None else trace_steps
                )
            ],
            accumulation_steps=checks.whole("Trainer.accumulation_steps", accumulation_steps),
            warm_start=checks.of_class("Trainer.warm_start", warm_start, WarmStart, "WarmStart"),
            freeze=checks.patterns("Trainer.freeze", () if freeze is None else freeze),
            transfer_dtype=tf.as_dtype(transfer_dtype) if transfer_dtype else None,
            compute_dtype=tf.bfloat16 if compute_dtype == "bfloat16" else None,
            steps_in_flight=steps_in_flight if self._mode.servers else 1,
            synthetic_input=checks.boolean("Trainer.synthetic_input", synthetic_input),
            export=checks.boolean("Trainer.export", export),
            keep_exports=checks.optional_whole("Trainer.keep_exports", keep_exports),
            update_secs=update_secs,
            export_secs=checks.positive("Trainer.export_secs", export_secs),
            startup_timeout_secs=checks.positive(
                "Trainer.startup_timeout_secs", startup_timeout_secs
            ),
            peer_timeout_secs=checks.number(
                "Trainer.peer_timeout_secs", peer_timeout_secs, least_patience
            ),
        )
        if self.task.type != "ps":
            self._settings.check_effects(is_evaluator=self.task.type == "evaluator")
        # A long op must hold up neither a checkpoint nor, if it is the checkpoint's, a step.
        saves = self._mode.servers and (topology.is_master or self.task.type == "ps")
        side_by_side = 2 if saves or self._settings.steps_in_flight > 1 else 1
        # Nor must a ps's upload.
        side_by_side += is_on_s3 and self.task.type == "ps"
        devices = self._settings.devices
        self.config = devices.config_for(self.task.type, topology.local_tasks(), side_by_side)
        if self.task in topology.workers:
            if (self._settings.towers or 1) > 1:
                self.config.device_count.setdefault("CPU", self._settings.towers)
            self._mode.configure(self.config)

    @property
    def runner(self) -> TaskRunner:
        """What the commands work with. It is no part of the public interface."""
        run_dir = open_run(self.train_dir)
        return TaskRunner(self._topology, self._settings, self._mode, self.config, run_dir)

    def run(self) -> Result:
        """Plays this task's part until the job is finished. The result tells what gates did."""
        runner = self.runner
        with contextlib.suppress(Held):
            runner.run(Invocation())
        return runner.result()

    def evaluate(self, checkpoint: str | int | None = None) -> dict[str, float]:
        """Scores a checkpoint ("latest", "best" or a step) on the whole evaluation set.

        By default it is the one that the job's result is about, or else the latest.
        """
        return on_demand.evaluate(self.runner, checkpoint)

    def export(self, checkpoint: str | int | None = None, *, force: bool = False) -> str:
        """Writes a checkpoint, named as for `evaluate`, as a SavedModel. Returns its folder.

        Unless it is told to `force` it, it raises TrainerError for one that fails the export gate.
        """
        return on_demand.export(self.runner, checkpoint, force=force)


def _by_pattern(given: Optimizer | Mapping[str, Optimizer]) -> dict[re.Pattern[str], Optimizer]:
    optimizers: dict[re.Pattern[str], Optimizer] = {}
    for text, optimizer in given.items() if isinstance(given, Mapping) else [("", given)]:
        setting = (
            f"Trainer.optimizer[{text!r}]" if isinstance(given, Mapping) else "Trainer.optimizer"
        )
        optimizer = cast(Optimizer, as_optimizer(optimizer, len(optimizers)))
        checks.of_class(setting, optimizer or "None", Optimizer, "SGD")
        if not hasattr(optimizer, "learning_rate"):
            raise ConfigError(f"{type(optimizer).__name__}.__init__ must call super().__init__.")
        (pattern,) = checks.patterns("A key of Trainer.optimizer", [text])
        optimizers[pattern] = optimizer
    return optimizers
