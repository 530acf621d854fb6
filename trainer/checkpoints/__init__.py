"""Everything about checkpoints: when to save, how to write them, and how to read them back.

`saver.py` learns from `schedule.py` that a checkpoint is due, and takes a snapshot. `saving.py`
turns the snapshot into files, and `catalog.py` publishes them. `restoring.py` goes the other way.
The variables take part only through the classes in `groups.py`.
"""
