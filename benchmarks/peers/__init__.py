"""One program a peer, run as `python -m benchmarks.peers.NAME ORDER_AS_JSON`.

Some run in environments that lack the trainer, so none imports it.
"""
