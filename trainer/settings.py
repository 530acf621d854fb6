"""A Trainer's keywords once they are validated, and what the command line adds to them."""

import dataclasses
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer.hooks import Criterion
from trainer.pipeline.plan import Goal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    model: Any
    train_data: Any
    eval_data: Any
    optimizer: Any
    batch_size: int
    goal: Goal
    seed: int
    mode: str
    loop: str
    hooks: Sequence[Any]
    checkpoint_steps: int | None
    checkpoint_secs: float | None
    keep_checkpoints: int
    eval_steps: int | None
    eval_secs: float | None
    keep_best: Criterion | None
    summary_steps: int
    trace_steps: Sequence[int]
    accumulation_steps: int
    warm_start: Any
    freeze: Sequence[re.Pattern[str]]
    transfer_dtype: Any
    synthetic_input: bool
    export: bool
    startup_timeout_secs: float
    peer_timeout_secs: float

    @property
    def ending(self) -> dict[str, Any]:
        """What decides when the job ends. A finished run goes on when this changes."""
        hooks = sorted(type(hook).__name__ for hook in self.hooks)
        return {**dataclasses.asdict(self.goal), "hooks": hooks}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Invocation:
    """How this process was started. A run from Python takes the defaults."""

    started: float = dataclasses.field(default_factory=time.time)
    environ: Mapping[str, str] = dataclasses.field(default_factory=dict)
    start_new_model: bool = False
    config_digest: str = ""
    # Where the config's modules and relative paths are found, the working directory first.
    folders: Sequence[str] = ()
    # Called once the model is built, when it is known which bindings are used.
    operative_config: Callable[[], str | None] = lambda: None
