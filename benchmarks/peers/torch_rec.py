"""TorchRec with FBGEMM's fused tables: in one process, or sharded over two on gloo."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
import torchrec
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers.meter import Meter
from benchmarks.peers.pytorch import run_replicas
from benchmarks.peers.tasks import WORKERS

CPU = torch.device("cpu")
LENGTHS = torch.ones(len(data.COLUMNS) * data.CLICK_BATCH, dtype=torch.int64)
OFFSETS = torch.arange(len(LENGTHS) + 1)


class Clicks(nn.Module):
    def __init__(self, tables: nn.Module, *, compiled: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = len(data.COLUMNS) * data.TABLE_WIDTH
        for shape in itertools.pairwise((inputs, *data.CLICK_HIDDEN, 1)):
            layers += [nn.Linear(*shape), nn.ReLU(inplace=True)]
            nn.init.xavier_uniform_(layers[-2].weight)
            nn.init.zeros_(layers[-2].bias)
        self.tables, self.dense = tables, nn.Sequential(*layers[:-1])
        if compiled:
            self.dense.compile()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """With everything that TorchRec would otherwise work out for each batch."""
        features = torchrec.KeyedJaggedTensor(
            list(data.COLUMNS),
            ids.reshape(-1),
            lengths=LENGTHS,
            offsets=OFFSETS,
            stride=data.CLICK_BATCH,
            length_per_key=[data.CLICK_BATCH] * len(data.COLUMNS),
        )
        return self.dense(self.tables(features).values())[:, 0]


def build(order: Order) -> tuple[nn.Module, Clicks]:
    limit, settings = 0.05 * 3**0.5, order.settings
    configs = [
        torchrec.EmbeddingBagConfig(
            name=name,
            num_embeddings=data.TABLE_ROWS,
            embedding_dim=data.TABLE_WIDTH,
            feature_names=[name],
            weight_init_min=-limit,
            weight_init_max=limit,
        )
        for name in data.COLUMNS
    ]
    rate = {"lr": data.ADAGRAD_RATE}
    if "sharding" not in settings:
        tables = FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, rate, device=CPU)
        model = plain = Clicks(tables, compiled=settings["compile"])
        fused = tables.fused_optimizer()
    else:
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), rate)
        plain, sharders = (
            Clicks(tables, compiled=settings["compile"]),
            [EmbeddingBagCollectionSharder()],
        )
        wanted = ParameterConstraints([settings["sharding"]], ["fused"])
        planner = EmbeddingShardingPlanner(
            Topology(WORKERS, "cpu"), constraints=dict.fromkeys(data.COLUMNS, wanted)
        )
        plan = planner.collective_plan(plain, sharders, torch.distributed.group.WORLD)
        model = DistributedModelParallel(plain, device=CPU, plan=plan, sharders=sharders)
        fused = model.fused_optimizer
    for sums in (value for state in fused.state.values() for value in state.values()):
        shards = getattr(sums, "local_shards", None)
        for tensor in [shard.tensor for shard in shards()] if shards else [sums]:
            tensor.fill_(data.ADAGRAD_FIRST_SUM)
    return model, plain


def load(order: Order, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    ids, labels = data.clicks(order.clicks_dir, part)
    return torch.from_numpy(ids).long(), torch.from_numpy(labels).float()


def batches(order: Order, rank: int, replicas: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    ids, labels = load(order, "train")
    random = torch.Generator().manual_seed(order.seed)
    while True:
        for rows in torch.randperm(len(ids), generator=random)[rank::replicas].split(
            data.CLICK_BATCH
        ):
            yield ids.index_select(0, rows).T, labels.index_select(0, rows)


def train(order: Order, rank: int = 0, replicas: int = 1) -> None:
    torch.set_flush_denormal(True)
    torch.set_num_threads(order.settings["threads"])
    torch.manual_seed(order.seed)
    model, plain = build(order)
    optimizer = torch.optim.Adagrad(
        plain.dense.parameters(),
        data.ADAGRAD_RATE,
        initial_accumulator_value=data.ADAGRAD_FIRST_SUM,
        fused=True,
    )
    test_ids, test_labels = load(order, "test")

    @torch.no_grad()
    def auc() -> float:
        """Every replica takes part, since each has some of the tables."""
        scores = torch.cat([model(part.T) for part in test_ids.split(data.CLICK_BATCH)])
        return data.auc(scores.numpy(), test_labels.numpy())

    meter = Meter(dataclasses.replace(order, seconds=math.inf) if rank else order, auc)
    for step, (ids, labels) in enumerate(batches(order, rank, replicas), 1):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(ids), labels).backward()
        optimizer.step()
        if meter.finished(step * data.CLICK_BATCH * replicas):
            return


def main(order: Order) -> None:
    if "sharding" in order.settings:
        run_replicas(order, train)
    else:
        train(order)


if __name__ == "__main__":
    main(Order.from_command_line())
