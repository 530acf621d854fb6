"""Judges new weights before they are exported, against bounds and against the newest export."""

import os
from collections.abc import Callable, Mapping, Sequence

from trainer.checkpoints.bundle import TensorInfo
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.gates import Gate
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote
from trainer.run.restore_points import restore_points

_FOLDER = "released"
_WHOSE = "the last export's"


class ExportGate:
    """Applies Trainer.export_gate, if there is one.

    The evaluation rows may change, and the newest export must then be scored again. So released/
    keeps the checkpoint that it was made from.
    """

    def __init__(self, gate: Gate | None, run_dir: RunDir) -> None:
        self._gate = gate
        self._run_dir = run_dir
        self._catalog = Catalog(run_dir.manifests().subfolder(_FOLDER))

    def keep_released(self) -> None:
        """Puts the newest export's checkpoint in released/, before it can be pruned."""
        exports, result = self._run_dir.exports(), self._run_dir.result()
        if not (self._gate and self._gate.max_worsening is not None and exports):
            self._catalog.remove(lambda stem: True)
            return
        note = ExportNote.read(exports[-1])
        if not note and result:
            # An export with no note is of the last result.
            step, record = result.chosen_step or result.step, self._run_dir.require_record()
            note = ExportNote(step=step, record=record.digest, metrics=result.metrics)
            note.write(exports[-1])
        chain = self._weights(note) if note else None
        if chain and os.path.dirname(chain.base.prefix) != self._catalog.folder:
            self._catalog.keep_only(chain)

    def objection(
        self,
        new: ExportNote,
        variables: Sequence[TensorInfo],
        score: Callable[[Chain], Mapping[str, float]],
    ) -> str:
        """Says why some weights must not be exported. It is empty if they may be.

        `score` evaluates other weights of a model with these `variables`, on the same rows.
        """
        gate, exports = self._gate, self._run_dir.exports()
        last = ExportNote.read(exports[-1]) if exports else None
        if not gate or (last and last.is_of_same_model(new)):
            return ""
        name = gate.criterion.name
        if not gate.can_judge(new.metrics):
            return f"its {name} is undefined on the evaluation rows, or there are none"
        objection = gate.objection(new.metrics, None, _WHOSE)
        if objection or not exports or gate.max_worsening is None:
            return objection
        metrics = self._on_same_rows(gate, last, new, variables, score) if last else {}
        if not gate.can_judge(metrics):
            return f"the last export's {name} on the same rows cannot be found, to compare it with"
        return gate.objection(new.metrics, gate.criterion.score(metrics), _WHOSE)

    def _on_same_rows(
        self,
        gate: Gate,
        last: ExportNote,
        new: ExportNote,
        variables: Sequence[TensorInfo],
        score: Callable[[Chain], Mapping[str, float]],
    ) -> Mapping[str, float]:
        """The last export's scores on the rows that the new weights were scored on."""
        are_known = bool(last.evaluated and new.evaluated)
        if are_known and last.evaluated == new.evaluated and gate.can_judge(last.metrics):
            return last.metrics
        chain = self._weights(last) if last.record == new.record else None
        if chain and not chain.differences(variables):
            return score(chain)
        # Its model is no longer the run's. Rows that are not files are known only by their count.
        is_alike = last.metrics.get("examples") == new.metrics["examples"]
        return last.metrics if is_alike and not are_known else {}

    def _weights(self, note: ExportNote) -> Chain | None:
        """Finds the checkpoint that an export was made from, wherever the run still has it."""
        own = Catalog(self._run_dir.manifests())
        points = (Catalog(p.run_dir.manifests()) for p in restore_points(self._run_dir))
        for catalog in (self._catalog, own, own.best(), *points):
            if chain := catalog.find(note.step, note.weights):
                return chain
        return None
