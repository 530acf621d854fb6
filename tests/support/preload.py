"""What the harness's fork server imports once, so that each command need not."""

from trainer.base.quiet import import_tensorflow

import_tensorflow()

import trainer.config.loading  # noqa: E402
import trainer.training  # noqa: E402, F401
