"""A distributed trainer for TensorFlow that survives the loss of any process."""

import lazy_loader

# The names in __init__.pyi load on first use: TensorFlow takes seconds, and `--help` must not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
