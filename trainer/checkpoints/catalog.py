"""Which checkpoints and deltas a folder has, and the newest that can be trusted."""

import logging
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from trainer import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints import bundle, checkpoint
from trainer.checkpoints.checkpoint import Checkpoint, Damaged
from trainer.checkpoints.deltas import PARENT_DIGEST, PARENT_STEP, Chain
from trainer.errors import ConfigError

_log = logging.getLogger(__name__)
_FILE = re.compile(r"model\.(ckpt|delta)-(\d+)\.(.+)")


class _Stem(NamedTuple):
    """What a checkpoint's files are named after. The greater is the better to resume from."""

    step: int
    is_ordinary: bool = True

    def __str__(self) -> str:
        return f"model.{'ckpt' if self.is_ordinary else 'delta'}-{self.step}"


class Catalog:
    """The files are the truth. The `checkpoint` file is written for other tools, and never read.

    A step stands for an ordinary checkpoint, unless a Chain is spoken of.
    """

    def __init__(self, folder: str, config: ConfigProto) -> None:
        self.folder = folder
        self.config = config
        self._verified: dict[_Stem, Checkpoint] = {}
        self._written: set[int] = set()  # digests
        self._damaged: dict[_Stem, Damaged] = {}
        self._warned: set[str] = set()

    def steps(self) -> list[int]:
        """The steps of the checkpoints that were completed, oldest first."""
        done = (stem for stem, name in self._files() if name.endswith(".index"))
        return sorted(stem.step for stem in done if stem.is_ordinary)

    def age(self, saved: Checkpoint) -> float:
        """The seconds since the first of a checkpoint's files was written."""
        own = os.path.basename(saved.prefix)
        paths = [os.path.join(self.folder, name) for s, name in self._files() if str(s) == own]
        return storage.age(*paths) if paths else math.inf

    def files(self, step: int) -> list[str]:
        """The names of a checkpoint's files, the index last."""
        return self._names(_Stem(step))

    def open(self, step: int, *, verify: bool = True) -> Checkpoint:
        return self._open(_Stem(step), verify)

    def open_chain(self, step: int) -> Chain:
        """The one that the master has chosen, and verified."""
        return self._chain(self._best_at(step), verify=False)

    def require_newest(self, *, deltas: bool = True) -> Chain:
        """The newest chain that reads whole. What was published here is taken on trust."""
        stems = {stem for stem, _ in self._files() if deltas or stem.is_ordinary}
        for stem in sorted(stems, reverse=True):
            try:
                chain = self._chain(stem, verify=True)
            except Damaged:
                continue
            if not chain.position.step and max(self.steps()):
                # Going back from a completed checkpoint to the first values is a fresh start.
                break
            for cause in sorted(self._causes() - self._warned):
                _log.warning("%s Using the checkpoint of step %d.", cause, stem.step)
            self._warned |= self._causes()
            return chain
        raise ConfigError(
            f"{self.folder} has no usable checkpoint. "
            f"{' '.join(sorted(self._causes())) or 'All are gone.'} "
            "Restore the files from a backup, or start over with --start_new_model."
        )

    def doubt(self) -> bool:
        """Has every value read again. Returns whether any had been taken on trust."""
        trusted, self._written, self._verified = self._written, set(), {}
        return bool(trusted)

    def choose(self, which: str | int) -> Checkpoint:
        """The checkpoint that a user names: "latest", "best" or a step."""
        if which == "latest":
            return self.require_newest(deltas=False).base
        catalog = self
        if which == "best":
            catalog = Catalog(os.path.join(self.folder, "best"), self.config)
            best = storage.read_json(os.path.join(catalog.folder, "metrics.json"))
            if not best:
                raise ConfigError(f"{self.folder} has no best checkpoint. Set Trainer.keep_best.")
            which = best["step"]
        if not str(which).isdecimal() or int(which) not in catalog.steps():
            raise ConfigError(
                f"The checkpoint is {which!r}. Give latest, best, or one of the steps "
                f"{catalog.steps()}."
            )
        try:
            return catalog.open(int(which))
        except Damaged as error:
            raise ConfigError(f"{error} Use another.") from None

    def tidy(self) -> None:
        """Sets aside what was found damaged or rests on that, and clears abandoned drafts."""
        for stem, name in self._files():
            if stem in self._damaged:
                storage.makedirs(os.path.join(self.folder, "damaged"))
                storage.rename(
                    os.path.join(self.folder, name), os.path.join(self.folder, "damaged", name)
                )
        self._damaged, self._warned = {}, set()
        for name in storage.listdir(self.folder):
            if name.startswith(bundle.DRAFT_PREFIX):
                storage.remove(os.path.join(self.folder, name))
        self.announce(self.steps())

    def publish(
        self, draft: bundle.Draft, step: int, keep: int, spare: Collection[int] = ()
    ) -> Checkpoint:
        """Makes a draft the newest checkpoint, then prunes all but `keep` and those to `spare`."""
        published = self._merge(draft, _Stem(step))
        steps = [found for found in self.steps() if found or not step]
        self.prune([found for found in steps if found in (*steps[-keep:], *spare, step)])
        return published

    def publish_delta(self, draft: bundle.Draft, step: int) -> Checkpoint:
        return self._merge(draft, _Stem(step, is_ordinary=False))

    def prune(self, kept: Sequence[int]) -> None:
        """The last but one keeps its deltas, in case the last is damaged."""
        self.announce(kept)
        self._remove(lambda s: s.step not in kept if s.is_ordinary else s.step <= kept[-2:][0])

    def remove_files(self, is_doomed: Callable[[int], bool]) -> None:
        self._remove(lambda stem: is_doomed(stem.step))

    def announce(self, steps: Iterable[int]) -> None:
        # Relative names let the folder be moved or copied.
        names = [_Stem(step) for step in steps]
        lines = [f'model_checkpoint_path: "{names[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{name}"' for name in names]
        storage.write_text(os.path.join(self.folder, "checkpoint"), "\n".join(lines) + "\n")

    def _merge(self, draft: bundle.Draft, stem: _Stem) -> Checkpoint:
        self._verified = {}
        draft.merge(str(stem), self.config)
        merged = self._open(stem, verify=False)
        self._written.add(merged.digest)
        return merged

    def _open(self, stem: _Stem, verify: bool) -> Checkpoint:
        if stem in self._verified:
            return self._verified[stem]
        place = os.path.join(self.folder, str(stem)), stem.step, self._names(stem), self.config
        opened = checkpoint.read(*place, verify=False)
        if verify:
            if opened.digest not in self._written:
                checkpoint.read(*place, verify=True)
            self._verified[stem] = opened
        return opened

    def _chain(self, stem: _Stem, *, verify: bool) -> Chain:
        if stem in self._damaged:
            raise self._damaged[stem]
        try:
            tip = self._open(stem, verify)
            if stem.is_ordinary:
                return Chain(tip)
            step = tip.numbers[PARENT_STEP]
            chain = self._chain(self._best_at(step), verify=verify)
            if chain.tip.digest != tip.numbers[PARENT_DIGEST]:
                raise Damaged(f"{tip.prefix} follows a step {step} that is gone or replaced.")
            return chain.followed_by(tip)
        except Damaged as error:
            self._damaged[stem] = error
            raise

    def _best_at(self, step: int) -> _Stem:
        """A cached listing may lack both."""
        for _ in storage.pauses(storage.STALE_SECS):
            if stems := [stem for stem, _ in self._files() if stem.step == step]:
                return max(stems)
        raise Damaged(f"{self.folder} has lost the checkpoint or delta of step {step}.")

    def _causes(self) -> set[str]:
        return set(map(str, self._damaged.values()))

    def _remove(self, is_doomed: Callable[[_Stem], bool]) -> None:
        for stem, name in reversed(self._files()):
            if is_doomed(stem):
                storage.remove(os.path.join(self.folder, name))

    def _names(self, stem: _Stem) -> list[str]:
        return [name for found, name in self._files() if found == stem]

    def _files(self) -> list[tuple[_Stem, str]]:
        matches = filter(None, map(_FILE.fullmatch, storage.listdir(self.folder)))
        return [(_Stem(int(match[2]), match[1] == "ckpt"), match[0]) for match in matches]
