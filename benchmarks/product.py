"""The trainer's side: `python -m trainer`, with its default summaries and checkpoints."""

import dataclasses
import json
import sys
from pathlib import Path

from benchmarks import data, processes
from benchmarks.order import WARM_UP_SECONDS, Order, Target
from benchmarks.peers.tasks import WORKERS


def image_config(model: str, fashion_dir: str) -> list[str]:
    """The shipped config, held to the peers' optimizer: Adam at a constant rate."""
    return [
        f"include 'fashion_{model}.gin'",
        "import benchmarks.jobs",
        f"DATA_DIR = {fashion_dir!r}",
        "Trainer.optimizer = @Adam()",
        f"Adam.learning_rate = {data.ADAM_RATE}",
        "Trainer.epochs = None",
    ]


def click_config(kind: str, order: Order) -> list[str]:
    return [
        "import benchmarks.jobs",
        "Trainer.model = @ClickModel()",
        "Trainer.train_data = @click_source()",
        f"click_source.folder = {order.clicks_dir!r}",
        f"click_source.kind = {kind!r}",
        f"click_source.decode_report = {order.folder + '-decode.json'!r}",
        "Trainer.optimizer = @Adagrad()",
        f"Adagrad.learning_rate = {data.ADAGRAD_RATE}",
        f"Adagrad.initial_accumulator = {data.ADAGRAD_FIRST_SUM}",
    ]


def write_config(train_dir: Path, lines: list[str]) -> list[str]:
    """Saves a gin file beside `train_dir`, and returns the flags that name both."""
    path = train_dir.with_suffix(".gin")
    path.write_text("\n".join([*lines, ""]))
    return [f"--train_dir={train_dir}", f"--gin_file={path}"]


@dataclasses.dataclass(frozen=True)
class Product:
    """`job` is "mlp", "cnn" or a kind of `click_source`. With no `mode`, it runs in one process.

    The trainer stops by steps, not by time, so `usual_rate` sizes the run.
    """

    name: str
    job: str
    usual_rate: float
    mode: str | None = None
    bindings: tuple[str, ...] = ()

    @property
    def batch_size(self) -> int:
        replicas = WORKERS if self.mode not in (None, "async") else 1
        return replicas * (data.IMAGE_BATCH if self.job in ("mlp", "cnn") else data.CLICK_BATCH)

    def measure(self, order: Order, home: Path) -> dict[str, float]:
        train_dir = Path(order.folder)
        examples = self.usual_rate * (WARM_UP_SECONDS + order.seconds)
        figures = self._train(order, train_dir, examples, [])
        result = json.loads((train_dir / "result.json").read_text())
        figures["examples_per_second"] = result["examples_per_second"]
        if (decoding := Path(order.folder + "-decode.json")).exists():
            figures |= json.loads(decoding.read_text())
        if order.target:
            figures |= self._to_accuracy(order, order.target, Path(order.folder + "-accuracy"))
        return figures

    def _to_accuracy(self, order: Order, target: Target, train_dir: Path) -> dict[str, float]:
        """A run of its own, because evaluating so often would disturb the timed one."""
        bindings = [
            f"Trainer.eval_steps = {target.every // self.batch_size}",
            "Trainer.hooks = [@StopAtScore()]",
            f"StopAtScore.metric = {target.metric!r}",
            f"StopAtScore.score = {target.score}",
            *["Trainer.eval_data = @test/click_source()", "test/click_source.kind = 'test'"]
            * (self.job == "memory"),
        ]
        self._train(order, train_dir, target.most, bindings)
        records = [json.loads(p.read_text()) for p in train_dir.glob("state/evaluations/*.json")]
        steps = [r["step"] for r in records if r["metrics"][target.metric] >= target.score]
        return {"examples_to_accuracy": min(steps) * self.batch_size} if steps else {}

    def _train(
        self, order: Order, train_dir: Path, examples: float, bindings: list[str]
    ) -> dict[str, float]:
        if self.job in ("mlp", "cnn"):
            lines = image_config(self.job, order.fashion_dir)
        else:
            lines = click_config(self.job, order)
        lines += [
            f"Trainer.batch_size = {self.batch_size}",
            f"Trainer.max_steps = {round(examples / self.batch_size)}",
            f"Trainer.seed = {order.seed}",
        ]
        command = [sys.executable, "-m", "trainer"]
        if self.mode:
            lines.append(f"Trainer.mode = {self.mode!r}")
            command += ["launch", f"--workers={WORKERS}", f"--ps={int(self.mode != 'allreduce')}"]
        command += write_config(train_dir, [*lines, *bindings, *self.bindings])
        # An empty cache, so that every run pays for decoding and reports it.
        return processes.run(command, train_dir, {"TRAINER_CACHE_DIR": f"{train_dir}-cache"})
