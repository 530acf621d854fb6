"""Publishes and prunes a folder's checkpoints, and finds the newest that can be trusted."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Collection, Sequence

from trainer import storage
from trainer.checkpoints import bundle, checkpoint, contents
from trainer.checkpoints.checkpoint import Chain, Checkpoint, Damaged
from trainer.checkpoints.manifests import MANIFEST_SUFFIX, Manifests, Stem
from trainer.errors import ConfigError
from trainer.pipeline.plan import Position

_log = logging.getLogger(__name__)


class Catalog:
    """One folder's checkpoints. It remembers which it has verified, and which are damaged.

    The manifests say what there is. The `checkpoint` file is written for other tools, never read.
    """

    def __init__(self, manifests: Manifests) -> None:
        self.folder = manifests.folder
        self._manifests = manifests
        self._verified: dict[Stem, Checkpoint] = {}
        self._published: set[int] = set()  # digests
        self._damaged: dict[Stem, Damaged] = {}
        self._warned: set[str] = set()

    def best(self) -> "Catalog":
        """The catalog of best/, which keeps a copy of the checkpoint that scored best."""
        return Catalog(self._manifests.subfolder("best"))

    def steps(self) -> list[int]:
        """The steps of the ordinary checkpoints, oldest first."""
        return [stem.step for stem in self._manifests.finished() if stem.is_ordinary]

    def age(self, chain: Chain) -> float:
        """The seconds since the first file of a chain's tip was written."""
        names = self._manifests.on_disk().get(Stem(chain.step, not chain.deltas), ())
        paths = [os.path.join(self.folder, name) for name in names]
        return storage.age(*paths) if paths else math.inf

    def open(self, step: int, *, verify: bool = False) -> Chain:
        """Opens what was saved at a step. To `verify` is to read every value."""
        return self._chain(self._stem_at(step), verify=verify)

    def find(self, step: int, digest: int | None) -> Chain | None:
        """Opens a step's checkpoint or delta, if it is still here and has any `digest` given."""
        for stem in reversed(self._manifests.finished()):
            with contextlib.suppress(Damaged):
                chain = self._chain(stem, verify=False) if stem.step == step else None
                if chain and digest in (None, chain.tip.digest):
                    return chain
        return None

    def require_newest(self) -> Chain:
        """Opens the newest chain that reads whole. What this process published is trusted."""
        for stem in sorted(self._manifests.on_disk(), reverse=True):
            try:
                chain = self._chain(stem, verify=True)
            except Damaged as error:
                self._damaged[stem] = error
                continue
            if not chain.step and max(self.steps()):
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

    def distrust(self) -> bool:
        """Has every value read again from now on. Returns whether any had been trusted unread."""
        had_trusted = bool(self._published)
        self._published, self._verified = set(), {}
        return had_trusted

    def choose(self, which: str | int) -> Chain:
        """Opens the checkpoint that a user names: "latest", "best" or a step."""
        if which == "latest":
            return self.require_newest()
        catalog = self
        if which == "best":
            catalog = self.best()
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
            return catalog.open(int(which), verify=True)
        except Damaged as error:
            raise ConfigError(f"{error} Use another.") from None

    def tidy(self) -> None:
        """Sets aside what `require_newest` passed over, and clears abandoned drafts."""
        aside = os.path.join(self.folder, "damaged")
        for stem, names in self._manifests.on_disk().items():
            if stem in self._damaged:
                storage.makedirs(aside)
                for name in reversed(names):
                    storage.rename(os.path.join(self.folder, name), os.path.join(aside, name))
        self._damaged, self._warned = {}, set()
        for name in storage.listdir(self.folder):
            if name.startswith(bundle.DRAFT_PREFIX):
                storage.remove(os.path.join(self.folder, name))
        self._announce(self.steps())

    def publish(
        self, draft: bundle.Draft, position: Position, keep: int, spare: Collection[int] = ()
    ) -> Chain:
        """Makes a draft the newest checkpoint, then prunes all but `keep` and those to `spare`."""
        published = self._finish(draft, position, Stem(position.step))
        # The first values are worth nothing once there are trained ones.
        steps = [step for step in self.steps() if step or not position.step]
        self.prune([step for step in steps if step in (*steps[-keep:], *spare, position.step)])
        return Chain(published)

    def publish_delta(self, draft: bundle.Draft, position: Position, parent: Chain) -> Chain:
        link = {contents.PARENT_STEP: parent.step, contents.PARENT_DIGEST: parent.tip.digest}
        draft.add(bundle.integers(name, value) for name, value in link.items())
        stem = Stem(position.step, is_ordinary=False)
        return parent.followed_by(self._finish(draft, position, stem))

    def prune_deltas(self, chain: Chain) -> None:
        """Removes the deltas that those of a chain have taken the place of."""
        kept = {delta.position.step for delta in chain.deltas}
        passed = range(chain.base.position.step + 1, chain.step)
        self.remove(lambda s: not s.is_ordinary and s.step in passed and s.step not in kept)

    def prune(self, kept: Sequence[int]) -> None:
        """Removes all other checkpoints. The last but one keeps its deltas, as a fallback."""
        self._announce(kept)
        fallback = kept[-2:][0]
        self.remove(lambda s: s.step not in kept if s.is_ordinary else s.step <= fallback)

    def remove(self, is_doomed: Callable[[Stem], bool]) -> None:
        for stem, names in self._manifests.on_disk().items():
            if is_doomed(stem):
                # The manifest goes first, so what a kill leaves behind is no checkpoint.
                paths = [os.path.join(self.folder, name) for name in names]
                storage.remove(self._manifests.prefix(stem) + MANIFEST_SUFFIX)
                others = [path for path in paths if not path.endswith(MANIFEST_SUFFIX)]
                storage.for_each(self.folder, storage.remove, others)

    def copy_in(self, chain: Chain) -> None:
        """Copies in a chain from another folder. Where it can, it links the files."""
        storage.makedirs(self.folder)
        for each in (chain.base, *chain.deltas):
            source = os.path.dirname(each.prefix)
            pairs = [
                [os.path.join(folder, name) for folder in (source, self.folder)]
                for name in each.files
            ]
            storage.for_each(source, lambda pair: storage.copy(*pair), pairs)
            storage.sync(self.folder)
            self._manifests.write(Stem(each.position.step, each is chain.base), each.files)

    def keep_only(self, chain: Chain) -> None:
        """Makes a chain from another folder the only one here."""
        self.remove(lambda stem: True)
        self.copy_in(chain)
        self._announce([chain.base.position.step])

    def return_to_best(self, position: Position) -> None:
        """Puts the best checkpoint's values into the one at `position`, the run's newest.

        The run keeps its place in the data. If this is cut short, it can be done again.
        """
        best = self.choose("best")
        if best.step not in self.steps():
            # The run then has a checkpoint at every moment.
            self.copy_in(best)
        reader = bundle.Reader(best.base.prefix)
        with bundle.draft(self.folder) as draft:
            for name, tensor in reader.tensors.items():
                if name not in contents.BOOKKEEPING:
                    draft.add((rows, reader.read(rows)) for rows in tensor.slices())
            self.remove(lambda stem: stem.step == position.step)
            self.publish(draft, position, keep=1, spare=self.steps())

    def _finish(self, draft: bundle.Draft, position: Position, stem: Stem) -> Checkpoint:
        self._verified = {}
        draft.add(contents.bookkeeping(position, draft.tensor_names))
        self._manifests.write(stem, draft.merge(self._manifests.name(stem)))
        published = self._open(stem, verify=False)
        self._published.add(published.digest)
        return published

    def _announce(self, steps: Sequence[int]) -> None:
        """Writes the `checkpoint` file. Its names are relative, so the folder may be moved."""
        names = [self._manifests.name(Stem(step)) for step in steps]
        lines = [f'model_checkpoint_path: "{names[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{name}"' for name in names]
        storage.write_text(os.path.join(self.folder, "checkpoint"), "\n".join(lines) + "\n")

    def _chain(self, stem: Stem, *, verify: bool) -> Chain:
        tip = self._open(stem, verify=verify)
        if stem.is_ordinary:
            return Chain(tip)
        step = tip.numbers[contents.PARENT_STEP]
        parent = self.open(step, verify=verify)
        if parent.tip.digest != tip.numbers[contents.PARENT_DIGEST]:
            raise Damaged(f"{tip.prefix} follows a step {step} that is gone or replaced.")
        return parent.followed_by(tip)

    def _open(self, stem: Stem, *, verify: bool) -> Checkpoint:
        if stem in self._damaged:
            raise self._damaged[stem]
        if stem in self._verified:
            return self._verified[stem]
        try:
            prefix, files = self._manifests.prefix(stem), self._files(stem)
            opened = checkpoint.read(prefix, stem.step, files, verify=False)
            if verify and opened.digest not in self._published:
                checkpoint.read(prefix, stem.step, files, verify=True)
        except Damaged as error:
            if verify:
                self._damaged[stem] = error
            raise
        if verify:
            self._verified[stem] = opened
        return opened

    def _files(self, stem: Stem) -> list[str]:
        """Reads the names in a manifest, and allows a cache its time to show one."""
        for _ in storage.pauses(storage.STALE_SECS):
            if files := self._manifests.read(stem):
                return files
        prefix = self._manifests.prefix(stem)
        raise Damaged(f"{prefix} is damaged or incomplete (it has no manifest).")

    def _stem_at(self, step: int) -> Stem:
        """Finds a step's checkpoint, or else its delta, and allows a cache its time likewise."""
        for _ in storage.pauses(storage.STALE_SECS):
            stems = [stem for stem in self._manifests.finished() if stem.step == step]
            if stems:
                return max(stems)
        raise Damaged(f"{self.folder} has lost the checkpoint or delta of step {step}.")

    def _causes(self) -> set[str]:
        return {str(error) for error in self._damaged.values()}
