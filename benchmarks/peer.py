"""A peer, its settings, and how to measure it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from benchmarks import environments, processes
from benchmarks.order import Order


@dataclasses.dataclass(frozen=True)
class Peer:
    """A program in benchmarks/peers. Settings in capitals are environment variables.

    `settings` are the fastest found. Each of `alternatives` is a change to them that was tried,
    and that `python -m benchmarks tune` tries again.
    """

    name: str
    program: str
    settings: dict[str, Any]
    alternatives: tuple[dict[str, Any], ...] = ()
    environment: str | None = None

    def changed(self, changes: dict[str, Any]) -> "Peer":
        return dataclasses.replace(self, settings={**self.settings, **changes})

    def measure(self, order: Order, home: Path) -> dict[str, float]:
        order = dataclasses.replace(order, settings=self.settings)
        folder = Path(order.folder)
        folder.mkdir()
        python = environments.python(home, self.environment)
        env = {
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            # NumPy's idle threads spin after an evaluation, on cores that training needs.
            "OPENBLAS_NUM_THREADS": "1",
            **{name: str(value) for name, value in self.settings.items() if name.isupper()},
        }
        command = [python, "-m", f"benchmarks.peers.{self.program}", order.to_argument()]
        memory = processes.run(command, folder, env)
        return {**json.loads((folder / "result.json").read_text()), **memory}
