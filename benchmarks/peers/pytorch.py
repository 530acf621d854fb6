"""PyTorch with fused Adam: in one process, or as DistributedDataParallel on gloo."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import WORKERS, Cluster, run_cluster


def build(name: str) -> nn.Module:
    layers: list[nn.Module] = []
    if name == "mlp":
        layers.append(nn.Flatten())
        for shape in itertools.pairwise(data.MLP_WIDTHS):
            layers += [nn.Linear(*shape), nn.ReLU(inplace=True)]
        layers.pop()
    else:
        for channels in ((1, 32), (32, 64)):
            layers += [nn.Conv2d(*channels, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        layers += [nn.Dropout(0.25), nn.Flatten(), nn.Linear(7 * 7 * 64, 128)]
        layers += [nn.ReLU(inplace=True), nn.Dropout(0.25), nn.Linear(128, 10)]
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


def load(order: Order, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = data.fashion(order.fashion_dir, part)
    return torch.from_numpy(images).unsqueeze(1), torch.from_numpy(labels)


def batches(order: Order, rank: int, replicas: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Indexes whole batches, which is several times faster than a DataLoader."""
    images, labels = load(order, "train")
    random = torch.Generator().manual_seed(order.seed)
    while True:
        share = torch.randperm(len(images), generator=random)[rank::replicas]
        for rows in share.split(data.IMAGE_BATCH)[:-1]:
            yield images.index_select(0, rows) * (1 / 255), labels.index_select(0, rows)


def train(order: Order, rank: int = 0, replicas: int = 1) -> None:
    settings = order.settings
    # As TensorFlow does. Adam's moments otherwise decay into slow denormal numbers.
    torch.set_flush_denormal(True)
    torch.set_num_threads(settings["threads"])
    torch.manual_seed(order.seed)
    model = plain = build(settings["model"])
    if settings.get("channels_last"):
        model.to(memory_format=torch.channels_last)
    if replicas > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=settings["static_graph"]
        )
    if settings["compile"]:
        model = torch.compile(model)
    optimizer = torch.optim.Adam(model.parameters(), data.ADAM_RATE, fused=True)
    test_images, test_labels = load(order, "t10k")

    @torch.no_grad()
    def accuracy() -> float:
        plain.eval()
        logits = torch.cat([plain(part * (1 / 255)) for part in test_images.split(125)])
        plain.train()
        return (logits.argmax(dim=1) == test_labels).float().mean().item()

    meter = Meter(order, accuracy)
    for step, (images, labels) in enumerate(batches(order, rank, replicas), 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if rank == 0 and meter.finished(step * data.IMAGE_BATCH * replicas):
            return


def run_replicas(order: Order, train: Callable[[Order, int, int], None]) -> None:
    def replica(order: Order, cluster: Cluster, job: str, index: int) -> None:
        address = f"tcp://{cluster[job][0]}"
        torch.distributed.init_process_group("gloo", address, rank=index, world_size=WORKERS)
        train(order, index, WORKERS)

    run_cluster(replica, order, worker=WORKERS)


def main(order: Order) -> None:
    if order.settings.get("distributed"):
        run_replicas(order, train)
    else:
        train(order)


if __name__ == "__main__":
    main(Order.from_command_line())
