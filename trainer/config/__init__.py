"""The only importer of gin. `flatten` needs neither TensorFlow nor the user's modules."""

from trainer.config.text import ConfigText, binding_from_flag, flatten

__all__ = ["ConfigText", "binding_from_flag", "flatten"]
