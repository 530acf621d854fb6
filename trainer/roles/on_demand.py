"""Evaluates or exports a run's checkpoint on request, outside any job."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainer.base.quiet import quiet_tensorflow
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.coordination.exclusion import settle
from trainer.errors import ConfigError, Held
from trainer.evaluation.export_gate import ExportGate
from trainer.evaluation.history import History
from trainer.evaluation.standalone import StandaloneScorer
from trainer.roles.exporting import held_message, note_for, publish
from trainer.roles.task import TaskRunner
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote
from trainer.run.layout import Layout

T = TypeVar("T")
_MOST_ATTEMPTS = 10


def evaluate(runner: TaskRunner, which: str | int | None) -> dict[str, float]:
    _check_run(runner.run_dir)
    with quiet_tensorflow(), _scorer(runner) as scorer:

        def score(chain: Chain) -> dict[str, float]:
            return {"step": chain.step, **scorer.score(chain, lambda: None).metrics}

        return with_checkpoint(runner.run_dir, which, score)


def export(runner: TaskRunner, which: str | int | None, *, force: bool) -> str:
    run_dir, settings = runner.run_dir, runner.settings
    _check_run(run_dir)
    record = run_dir.require_record()

    def write(chain: Chain) -> str:
        chain.check_fits(layout.inventory.specs)
        if settings.export_gate and not force:
            note = _passed(runner, chain)
        else:
            history = History(run_dir, Catalog(run_dir.manifests()), None)
            note = note_for(chain, record, history.metrics(chain.step) or {}, None)
        folder = publish(settings, layout, run_dir, runner.config, chain, note)
        result = run_dir.result()
        if result and result.export_held and chain.step == (result.chosen_step or result.step):
            run_dir.result_file.write(dataclasses.replace(result, export_held=False).to_json())
        return folder

    with quiet_tensorflow():
        runner.claim_devices()
        layout = Layout(runner.topology, settings, record.schema)
        return with_checkpoint(run_dir, which, write)


def _passed(runner: TaskRunner, chain: Chain) -> ExportNote:
    """Scores some weights, and raises unless they pass the export gate."""
    run_dir = runner.run_dir
    with _scorer(runner) as scorer:
        metrics, source = scorer.score(chain, lambda: None).metrics, scorer.source_of(chain)
        note = note_for(chain, run_dir.require_record(), metrics, source)
        objection = ExportGate(runner.settings.export_gate, run_dir).objection(
            note, scorer.specs, lambda other: scorer.score(other, lambda: None, source).metrics
        )
    if objection:
        raise Held(held_message(run_dir, note, objection))
    return note


def _check_run(run_dir: RunDir) -> None:
    run_dir.require_record()
    settle(run_dir)


@contextlib.contextmanager
def _scorer(runner: TaskRunner) -> Iterator[StandaloneScorer]:
    tower = runner.claim_devices()[0]
    scorer = StandaloneScorer(runner.settings, runner.run_dir, runner.config, tower)
    with contextlib.closing(scorer):
        yield scorer


def with_checkpoint(run_dir: RunDir, which: str | int | None, use: Callable[[Chain], T]) -> T:
    """Uses a checkpoint, and chooses again if a live job has pruned it meanwhile."""
    if run_dir.must_begin_again():
        raise ConfigError(
            f"{run_dir.path} is rolled back to its beginning, so it has no weights. Run its "
            "training command first."
        )
    attempts = itertools.count(1)
    while True:
        newest = run_dir.saved_step()
        try:
            catalog = Catalog(run_dir.manifests())
            return use(catalog.choose(run_dir.chosen() if which is None else which))
        except (ConfigError, FileNotFoundError):
            if run_dir.saved_step() == newest or next(attempts) == _MOST_ATTEMPTS:
                raise
