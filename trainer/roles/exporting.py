"""Publishes a run's weights as its newest export."""

import shlex
from collections.abc import Mapping

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.checkpoint import Chain
from trainer.evaluation.export_gate import ExportGate
from trainer.run.directory import RunDir, RunRecord
from trainer.run.exports import ExportNote
from trainer.run.settings import Settings
from trainer.serving.export import export_model
from trainer.sources.bound import BoundSource


def note_for(
    chain: Chain, record: RunRecord, metrics: Mapping[str, float], source: BoundSource | None
) -> ExportNote:
    """Describes some weights, which have these `metrics` on a source."""
    return ExportNote(
        step=chain.step,
        weights=chain.tip.digest,
        record=record.digest,
        evaluated=source.files_digest if source else None,
        metrics=metrics,
    )


def held_message(run_dir: RunDir, note: ExportNote, objection: str) -> str:
    return (
        f"The gate has held the export of step {note.step:,}: {objection}. To publish it anyway, "
        f"run `python -m trainer export --force {shlex.quote(f'--train_dir={run_dir.path}')}`."
    )


def publish(
    settings: Settings, run_dir: RunDir, config: ConfigProto, chain: Chain, note: ExportNote
) -> str:
    """Writes the export, whose folder it returns, and prunes the old ones."""
    folder = export_model(
        model=settings.model,
        schema=run_dir.require_record().schema,
        chain=chain,
        config=config,
        root=run_dir.export_root,
        seed=settings.seed,
        note=note,
    )
    with storage.writing(run_dir.path):
        ExportGate(settings.export_gate, run_dir).keep_released()
        run_dir.prune_exports(settings.keep_exports)
    return folder
