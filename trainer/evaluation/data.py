"""Opens a run's evaluation rows."""

from trainer.errors import ConfigError
from trainer.run.directory import RunRecord
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource, in_recorded_order


def evaluation_source(settings: Settings, record: RunRecord) -> BoundSource:
    source = settings.eval_data
    if source is None:
        raise ConfigError("There is nothing to evaluate on. Set Trainer.eval_data.")
    return BoundSource(in_recorded_order(source, record.files), record.schema)
