"""A Trainer's keywords once they are validated, and what the command line adds to them."""

import dataclasses
import functools
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import tensorflow as tf

from trainer.base.criterion import Criterion
from trainer.checkpoints.schedule import Cadence
from trainer.devices import Devices
from trainer.errors import ConfigError
from trainer.gates import Gate
from trainer.hooks import EarlyStopping, Hook
from trainer.model import CompiledModel, ModelLike
from trainer.optimizers import Adam, Optimizer
from trainer.pipeline.plan import Goal
from trainer.run.ending import Ending
from trainer.run.plateau import Plateau
from trainer.sources.base import SourceLike
from trainer.sources.file_parts import FileParts
from trainer.sources.from_files import FileSource, evaluation_files
from trainer.sources.growing import GrowingSource, SinglePart
from trainer.tracing.foreign_optimizers import as_optimizer
from trainer.warm_start import WarmStart

EXPORT_SECS = 3600


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    model: ModelLike
    train_data: SourceLike | GrowingSource
    eval_data: SourceLike | None
    given_optimizers: Mapping[re.Pattern[str], Optimizer] | None
    batch_size: int
    goal: Goal
    part_epochs: int  # for a part that is not the only one
    follow_secs: float | None
    evaluate_parts: bool
    accept_parts: Sequence[str]
    accept_changes: bool
    part_gate: Gate | None
    export_gate: Gate | None
    keep_restore_points: int
    seed: int
    mode: str
    readers: int  # workers that each train batches of their own
    loop: str
    devices: Devices
    towers: int | None
    hooks: Sequence[Hook]
    session_hooks: Sequence[tf.compat.v1.train.SessionRunHook]
    checkpoint_steps: int | None
    cadence: Cadence
    keep_checkpoints: int
    eval_steps: int | None
    eval_secs: float | None
    keep_best: Criterion | None
    slices: Sequence[str]
    plateau: Plateau | None
    summary_steps: int
    trace_steps: Sequence[int]
    accumulation_steps: int
    warm_start: WarmStart | None
    freeze: Sequence[re.Pattern[str]]
    transfer_dtype: tf.DType | None
    compute_dtype: tf.DType | None
    steps_in_flight: int
    synthetic_input: bool
    export: bool
    keep_exports: int | None
    update_secs: float | None
    export_secs: float
    startup_timeout_secs: float
    peer_timeout_secs: float
    # Tells this job from others that have the same goal in the same run.
    serial: int | None = None

    ending: Ending = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        enders = [*self.hooks, *self.session_hooks, *filter(None, [self.plateau])]
        follows = {"follows": True} if self.follow_secs else {}
        serial = {} if self.serial is None else {"serial": self.serial}
        ending = Ending(dataclasses.asdict(self.goal) | follows | serial, enders)
        object.__setattr__(self, "ending", ending)

    @functools.cached_property
    def optimizers(self) -> Mapping[re.Pattern[str], Optimizer]:
        """The optimizers: as given, the model's own, or Adam. Build the model first."""
        if self.given_optimizers is not None:
            return self.given_optimizers
        own = self.model.compiled_optimizer() if isinstance(self.model, CompiledModel) else None
        return {re.compile(""): cast(Optimizer, as_optimizer(own) or Adam())}

    def growing_source(self) -> GrowingSource:
        """The training data as parts. The built-in kinds are made anew for each caller."""
        data = self.train_data
        if isinstance(data, GrowingSource):
            return data
        if isinstance(data, FileSource):
            if own := data.own_parts(self.accept_parts, bool(self.follow_secs)):
                return own
            evaluation = evaluation_files(data, self.eval_data)
            is_hurried = bool(self.follow_secs and self.update_secs)
            return FileParts(data, evaluation, self.accept_parts, self.follow_secs, is_hurried)
        return SinglePart(data)

    @property
    def evaluation_settings(self) -> list[str]:
        """The names of those that are set, and that need rows to evaluate on."""
        names = ("eval_steps", "eval_secs", "keep_best", "export_gate")
        return [f"Trainer.{name}" for name in names if getattr(self, name)]

    @property
    def best_by(self) -> Criterion | None:
        """What chooses the checkpoint in best/."""
        return self.plateau.criterion if self.plateau else self.keep_best

    @property
    def criteria(self) -> list[Criterion]:
        """Every metric that a setting names."""
        stoppers = [hook.criterion for hook in self.hooks if isinstance(hook, EarlyStopping)]
        gates = [gate.criterion for gate in (self.part_gate, self.export_gate) if gate]
        return [*filter(None, [self.keep_best]), *stoppers, *gates]

    @property
    def scores_every_part(self) -> bool:
        return self.evaluate_parts or bool(self.part_gate)

    @property
    def stops_early(self) -> bool:
        return any(isinstance(hook, EarlyStopping) for hook in self.hooks)

    @property
    def favours_lone_part(self) -> bool:
        """Whether a run's first part is trained by another rule while it is the only one."""
        epochs = None if self.follow_secs else self.goal.epochs
        return bool(epochs) and (epochs != self.part_epochs or self.stops_early)

    def check_effects(self, *, is_evaluator: bool) -> None:
        """Refuses a setting that the others leave with nothing to do."""
        users = {"EarlyStopping": self.stops_early, "The evaluator": is_evaluator}
        needy = [*self.evaluation_settings, *(name for name in users if users[name])]
        if needy and self.eval_data is None:
            raise ConfigError(f"{needy[0]} needs an evaluation set. Set Trainer.eval_data.")
        name = type(self.train_data).__name__
        about_new_data = [
            n for n in ("follow_secs", "accept_parts", "part_gate") if getattr(self, n)
        ]
        if about_new_data and not isinstance(self.train_data, FileSource | GrowingSource):
            raise ConfigError(
                f"Trainer.{about_new_data[0]} is about new data, and {name} reads none. Use a "
                "source of files such as TableSource, or a GrowingSource."
            )
        for setting in ("export_gate", "update_secs"):
            if getattr(self, setting) and not self.export:
                raise ConfigError(f"Trainer.export is False, so remove Trainer.{setting}.")
        if self.export_secs != EXPORT_SECS and not self.update_secs:
            raise ConfigError(
                "Trainer.export_secs is the time between whole exports in a job that publishes "
                "updates. Set Trainer.update_secs too, or remove it."
            )

    def hooks_with(self, method: str) -> list[Hook]:
        """The hooks, of any class, that do anything in `method`."""
        found = ((hook, getattr(hook, method, None)) for hook in self.hooks)
        idle = getattr(Hook, method)
        return [h for h, bound in found if bound and getattr(bound, "__func__", None) is not idle]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Invocation:
    """How this process was started. A run from Python takes the defaults."""

    started: float = dataclasses.field(default_factory=time.time)
    environ: Mapping[str, str] = dataclasses.field(default_factory=dict)
    start_new_model: bool = False
    config_digest: str = ""
    # Where the config's modules and relative paths are found, the working directory first.
    folders: Sequence[str] = ()
    # Whether the master has gone on to a later job, so that this one's notices may be gone.
    is_over: Callable[[], bool] = lambda: False
    # Called once the model is built, when it is known which bindings are used.
    operative_config: Callable[[], str | None] = lambda: None
