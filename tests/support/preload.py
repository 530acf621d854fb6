"""What the harness's fork server imports once, so that each command need not."""

import importlib

import trainer
from trainer import cli
from trainer.base import memory
from trainer.base.quiet import import_tensorflow

import_tensorflow()

with memory.without_gc():
    for name in trainer.__all__:
        getattr(trainer, name)
    for name in (
        *(f"trainer.cli.{command}" for command in cli.COMMANDS),
        "trainer.config.loading",
        "trainer.launchers.local",
        "trainer.serving.predict.streaming",
        "trainer.serving.recommend.batch",
        "trainer.sources.tables.parquet",
        "tests.support.harness",
        "tests.support.settled_files",
        "tests.support.untidy",
        # pyarrow imports it on first use, where it is installed.
        "pandas",
    ):
        importlib.import_module(name)
