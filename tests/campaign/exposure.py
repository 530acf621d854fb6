"""Judges from outside how much training a job ever had that no checkpoint held."""

import collections
import os
import threading
import time

# A longer wait between two entries of the diary was a fault, a hook or one of the long steps.
_IDLE_SECS = 0.5


class Watcher:
    """Notes when each checkpoint or delta appears, and for how long each was being written."""

    def __init__(self, train_dir, is_on_s3):
        # From a checkpoint's appearing to its draft's removal. On S3, each file takes a request.
        self._tidying_secs = 5 if is_on_s3 else 0.5
        self._train_dir = train_dir
        self._appeared, self._drafts = {}, {}
        self._ended = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self):
        self._ended.set()

    @property
    def longest_write(self):
        """Of those that were finished. One whose writer was killed lies about until it is back."""
        ends = self._appeared.values()
        spans = self._drafts.values()
        done = [end - a for a, b in spans for end in ends if -0.5 < b - end < self._tidying_secs]
        return max(done, default=0)

    def most_at_stake(self, diary):
        """In seconds, with each step counted at the least time that it ever took."""
        cost, last = collections.defaultdict(list), {}
        for at, pid, step in diary:
            then, before = last.get(pid, (0, step))
            if at - then < _IDLE_SECS:
                for each in range(before, step):
                    cost[each].append((at - then) / (step - before))
            last[pid] = at, step
        saved, most = 0, 0
        for step, at in sorted(self._appeared.items(), key=lambda item: item[1]):
            reached = max((done for when, _, done in diary if when < at), default=0)
            most = max(most, sum(min(cost[each], default=0) for each in range(saved, reached)))
            saved = max(saved, step)
        return most

    def _watch(self):
        while not self._ended.wait(0.02):
            now = time.monotonic()
            for name in os.listdir(self._train_dir) if self._train_dir.exists() else ():
                if name.startswith(".saving-"):
                    self._drafts[name] = (self._drafts.get(name, [now])[0], now)
                elif name.startswith("model.") and name.endswith(".json"):
                    self._appeared.setdefault(int(name.removesuffix(".json").split("-")[1]), now)
