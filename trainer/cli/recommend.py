"""Writes the best items for each query in a file."""

import functools

from absl import flags as absl_flags

from trainer.base.quiet import quiet_tensorflow
from trainer.cli import answering, flags
from trainer.errors import ConfigError
from trainer.serving.recommend.ranking import MOST_TOP, USUAL_TOP

SHARED = (flags.TRAIN_DIR, flags.INPUT, flags.ITEMS, flags.OUTPUT, flags.KEYS, *flags.GIN)
TOP = absl_flags.DEFINE_integer("top", USUAL_TOP, "Items for each query.", 1, MOST_TOP)
EXCLUDE = absl_flags.DEFINE_multi_string(
    "exclude", [], "Tables of the queries and items not to pair. Repeatable."
)


def run() -> None:
    if not (flags.INPUT.value and flags.ITEMS.value):
        raise ConfigError("Give --input, a table of queries, and --items, a table of items.")
    run_dir = answering.given_run()
    queries, items = (flags.data_files(f.name, f.value) for f in (flags.INPUT, flags.ITEMS))
    excluded = flags.data_files("exclude", EXCLUDE.value) if EXCLUDE.value else []
    follower = answering.follower_of(run_dir)
    from trainer.serving.recommend.batch import recommend

    with quiet_tensorflow():
        recommend(
            follower.require_newest(),
            read_as=functools.partial(answering.with_reading_options, run_dir=run_dir),
            queries=queries,
            items=items,
            excluded=excluded,
            top=TOP.value,
            keys=flags.KEYS.value,
            output=flags.OUTPUT.value,
        )
