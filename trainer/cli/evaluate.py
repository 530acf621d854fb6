"""Scores a checkpoint on the whole evaluation set, and prints one JSON object."""

import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from trainer.cli import flags, startup
from trainer.errors import ConfigError, PeerLost
from trainer.result import metrics_to_json
from trainer.run.progress import Progress

if TYPE_CHECKING:
    from trainer.training import Trainer

SHARED = (flags.TRAIN_DIR, flags.CHECKPOINT, *flags.GIN)
FOLLOW = absl_flags.DEFINE_bool("follow", False, "Scores each new checkpoint until the job ends.")
_POLL_SECS = 0.2


def run() -> None:
    if FOLLOW.value and flags.CHECKPOINT.present:
        raise ConfigError("--follow always takes the newest checkpoint. Drop --checkpoint.")
    trainer = startup.trainer_from_run()
    if FOLLOW.value:
        _follow(trainer)
    else:
        _print(trainer.evaluate(flags.CHECKPOINT.value))


def _print(scores: Mapping[str, float]) -> None:
    print(json.dumps(metrics_to_json(scores)), flush=True)


def _follow(trainer: "Trainer") -> None:
    from trainer.base.quiet import quiet_tensorflow
    from trainer.checkpoints.catalog import Catalog
    from trainer.evaluation.standalone import StandaloneScorer

    run_dir, settings = trainer.runner.run_dir, trainer.runner.settings
    catalog = Catalog(run_dir.manifests())
    patience = settings.startup_timeout_secs
    scored, heard = None, time.monotonic()
    progress: Progress | None = None
    with quiet_tensorflow():
        tower = trainer.runner.claim_devices()[0]
        scorer = StandaloneScorer(settings, run_dir, trainer.config, tower)
        while True:
            finished = run_dir.final_result()
            step = max(catalog.steps(), default=0)
            is_new = step != scored and (step or finished)
            scores = scorer.try_score(step, lambda: None) if is_new else None
            if scores:
                scored = step
                _print({"step": step, **scores.metrics})
            if finished:
                return
            earlier, progress = progress, Progress.read(run_dir)
            if progress != earlier:
                heard = time.monotonic()
            if time.monotonic() - heard > patience:
                raise PeerLost(
                    f"Nothing has trained in {run_dir.path} for {patience:g} s. Resume it."
                )
            time.sleep(_POLL_SECS)
