"""Compares a run with the settings that continue it, and changes it if its user accepts that."""

import logging

from trainer import storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError, sentences
from trainer.roles.column_changes import feature_differences
from trainer.run import restore_points, switch
from trainer.run.directory import RunDir, StateFolder
from trainer.run.job import Job
from trainer.run.parts import PartList
from trainer.sources.from_files import ACCEPT_CHANGES
from trainer.variables.carrying import Carrying
from trainer.variables.changed_checkpoint import write_changed

_log = logging.getLogger(__name__)


class Change:
    """What differs between a run's weights, in `chain`, and the `new` job that would go on.

    The `old` job has the same settings, with the run's columns.
    """

    def __init__(self, old: Job, new: Job, chain: Chain) -> None:
        self._job = new
        self.lines: list[str] = []
        if new.inventory.is_declared:
            return
        still = new.changed_columns
        self.columns = {name: how for name, how in old.changed_columns.items() if name not in still}
        if not old.changed_columns:
            self.columns = feature_differences(old.schema, new.schema)
        # Other ids for the same values would make nonsense of a table's rows.
        before, now = old.schema.input_columns, new.schema.input_columns
        recoded = [
            feature
            for name, column in now.items()
            if name in self.columns and (name not in before or before[name].type != column.type)
            for feature in column.features()
        ]
        self._carrying = Carrying(
            model=new.settings.model,
            inventory=new.inventory,
            chain=chain,
            schemas=(old.schema, new.schema),
            old_blocks=old.record.blocks,
            recoded=recoded,
        )
        self.lines = [*self.columns.values(), *self._carrying.differences()]

    def check_accepted(self) -> None:
        if self.lines and not self._job.settings.accept_changes:
            raise ConfigError(
                f"The model differs from the run's:{sentences(self.lines)}\n{ACCEPT_CHANGES}"
            )

    def make(self, run_dir: RunDir, chain: Chain, parts: PartList, config: str | None) -> None:
        """Replaces the run's checkpoints with one of the new model, at the step of `chain`."""
        job = self._job
        _log.info("Changing the run after step %s:%s", f"{chain.step:,}", sentences(self.lines))
        restore_points.keep(run_dir, chain, job.settings.keep_restore_points)
        staged = switch.stage(run_dir)
        write_changed(
            Catalog(staged.manifests()),
            chain,
            self._carrying,
            slots=job.assignment.slots,
            seed=job.settings.seed,
            notes=job.layout.notes(self._carrying.slots_began(chain)),
        )
        staged.write_parts(parts.records, [])
        staged.write_record(job.full_record())
        if config is not None:
            storage.write_text(staged.config_path, config)
        run_dir.entry(StateFolder.EVALUATIONS, chain.step).remove()
        switch.commit(run_dir, switch.weights_of(run_dir))
