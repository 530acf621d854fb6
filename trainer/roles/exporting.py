"""Publishes a run's weights as its newest export."""

import contextlib
import dataclasses
import shlex
from collections.abc import Mapping

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.evaluation.export_gate import ExportGate
from trainer.models.two_tower import TwoTower
from trainer.run import update_log
from trainer.run.directory import RunDir, RunRecord
from trainer.run.exports import ExportNote, version_of
from trainer.run.layout import Layout
from trainer.run.settings import Settings
from trainer.run.update_log import UpdateLog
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
    settings: Settings,
    layout: Layout,
    run_dir: RunDir,
    config: ConfigProto,
    chain: Chain,
    note: ExportNote,
) -> str:
    """Writes the export, whose folder it returns, and prunes the old ones and their updates."""
    model, earlier = settings.model, run_dir.newest_export()
    follows = note.follows or (_way_from(run_dir, earlier, chain) if earlier else None)
    ids = model.id_features(layout.schema) if isinstance(model, TwoTower) else {}
    folder = export_model(
        model=model,
        schema=layout.schema,
        chain=chain,
        config=config,
        root=run_dir.export_root,
        seed=settings.seed,
        note=dataclasses.replace(note, follows=follows, ids=ids),
        layout_hash=layout.layout_hash if layout.has_updates else None,
    )
    with storage.writing(run_dir.path):
        ExportGate(settings.export_gate, run_dir).keep_released()
        run_dir.prune_exports(settings.keep_exports)
        # A server may still be on its way through the updates of the export before.
        update_log.prune(run_dir, version_of(earlier or folder))
    return folder


def _way_from(run_dir: RunDir, earlier: str, chain: Chain) -> tuple[int, int] | None:
    """An earlier export's version, and how many of its updates lead to these weights, if any do."""
    with contextlib.suppress(ConfigError):
        last = UpdateLog(run_dir, version_of(earlier)).newest()
        is_at_step = last is not None and last.step == chain.step
        if last and is_at_step and Catalog(run_dir.manifests()).find(last.step, last.checkpoint):
            return version_of(earlier), last.number
    return None
