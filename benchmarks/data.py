"""The data and model sizes that every contender shares. Needs only NumPy."""

import gzip
from pathlib import Path

import numpy as np

IMAGE_BATCH = 128
MLP_WIDTHS = (784, 256, 128, 100, 10)
ADAM_RATE = 0.001

COLUMNS = tuple(f"c{index:02}" for index in range(26))
TABLE_ROWS = 100_000
TABLE_WIDTH = 16
CLICK_HIDDEN = (256, 128)
CLICK_BATCH = 512
CLICK_ROWS = 512_000
HELD_OUT_CLICKS = 25_600
ADAGRAD_RATE = 0.05
# Small, as PyTorch's is, or the tables would hardly learn.
ADAGRAD_FIRST_SUM = 1e-4

Arrays = tuple[np.ndarray, np.ndarray]


def fashion(folder: str, part: str) -> Arrays:
    """Fashion-MNIST's "train" or "t10k" part: uint8 images of 28 by 28, and int64 labels."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress(Path(folder, f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28).copy()
    return images, read("labels-idx1", 8).astype(np.int64)


def clicks(folder: str, part: str = "train") -> Arrays:
    """The "train" or "test" rows of `click_files`: int32 ids, a column a table, and labels."""
    with np.load(Path(folder, f"{part}.npz")) as arrays:
        return arrays["ids"], arrays["labels"]


def mlp_accuracy(weights: list[np.ndarray], test: Arrays) -> float:
    """Scores the MLP whose kernels and biases alternate in `weights`."""
    images, labels = test
    values = images.reshape(len(images), -1).astype(np.float32) / 255
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        values = np.maximum(values @ kernel + bias, 0)
    return float(np.mean((values @ weights[-2] + weights[-1]).argmax(axis=1) == labels))


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    ranks, clicked = scores.argsort().argsort(), int(labels.sum())
    wins = ranks[labels > 0].sum() - clicked * (clicked - 1) / 2
    return float(wins / clicked / (len(labels) - clicked))
