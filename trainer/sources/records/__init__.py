"""The parts of reading TFRecord files: framing, inspection and parsing."""
