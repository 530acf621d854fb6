"""retrieval.gin with no settings, beside EASE: `python -m benchmarks.retrieval`."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

TOP, PAIRS, USERS_AT_ONCE = 10, 300_000, 1000
EASE_PENALTIES = (100, 300, 1000)


def drawn(users: int, log_chances: Callable[[int], np.ndarray], seed: int) -> pd.DataFrame:
    """Distinct items for each user. `log_chances` gives a row for each of some new users."""
    random = np.random.default_rng(seed)
    activity = random.lognormal(0, 0.8, users)
    counts = np.maximum(activity / activity.sum() * PAIRS, 5).astype(int)
    items = []
    for some in np.array_split(counts, users // USERS_AT_ONCE):
        scores = log_chances(len(some))
        order = np.argsort(-scores - random.gumbel(size=scores.shape))
        items += [row[:count] for row, count in zip(order, some, strict=True)]
    return pd.DataFrame({"user": np.repeat(range(users), [*map(len, items)])}).assign(
        item=np.concatenate(items)
    )


def factors() -> pd.DataFrame:
    """Tastes and items that have 16 hidden factors."""
    random = np.random.default_rng(0)
    items, popularity = random.normal(size=(16, 3000)), random.normal(0, 1.2, 3000)
    return drawn(6000, lambda count: random.normal(size=(count, 16)) @ items / 2 + popularity, 1)


def topics() -> pd.DataFrame:
    """Many users with few rows, each of whom likes a few of 60 topics."""
    random = np.random.default_rng(2)
    is_home = random.integers(60, size=3500) == np.arange(60)[:, None]
    chances = random.lognormal(0, 1.2, 3500) * (is_home + 0.002)
    chances /= chances.sum(1, keepdims=True)
    return drawn(15_000, lambda count: np.log(random.dirichlet([0.04] * 60, count) @ chances), 3)


def retail(folder: Path) -> pd.DataFrame:
    rows = pd.concat(pd.read_csv(path, dtype=str) for path in sorted(folder.glob("*.csv.gz")))
    return rows[["CustomerID", "StockCode"]].dropna().set_axis(["user", "item"], axis=1)


class Split:
    """A random four fifths of the distinct pairs, and the others whose user and item those have."""

    def __init__(self, pairs: pd.DataFrame) -> None:
        pairs = pairs.drop_duplicates().sample(frac=1, random_state=0)
        self.train, test = pairs[: len(pairs) * 4 // 5], pairs[len(pairs) * 4 // 5 :]
        self.users, self.items = (pd.Index(self.train[name].unique()) for name in ("user", "item"))
        known = test.user.isin(self.users) & test.item.isin(self.items)
        self.seen, self._wanted = self._matrix(self.train), self._matrix(test[known])

    def ndcg(self, scores_of: Callable[[slice], np.ndarray]) -> float:
        """The mean over the users who have a test item, with their training items left out."""
        discounts, found = 1 / np.log2(np.arange(TOP) + 2), []
        for start in range(0, len(self.users), USERS_AT_ONCE):
            users = slice(start, start + USERS_AT_ONCE)
            scores = np.where(self.seen[users].toarray(), -np.inf, scores_of(users))
            wanted = self._wanted[users].toarray()
            gains = np.take_along_axis(wanted, np.argsort(-scores)[:, :TOP], 1) @ discounts
            counts = np.minimum(wanted.sum(1), TOP).astype(int)
            found.append((gains / np.cumsum(discounts)[counts - 1])[counts > 0])
        return float(np.concatenate(found).mean())

    def _matrix(self, pairs: pd.DataFrame) -> sparse.csr_array:
        places = self.users.get_indexer(pairs.user), self.items.get_indexer(pairs.item)
        shape = len(self.users), len(self.items)
        return sparse.csr_array((np.ones(len(pairs), np.float32), places), shape)


def ease(split: Split, penalty: float) -> float:
    together = (split.seen.T @ split.seen).toarray()
    inverse = np.linalg.inv(together + penalty * np.eye(len(together), dtype=np.float32))
    weights = np.eye(len(together), dtype=np.float32) - inverse / np.diag(inverse)
    return split.ndcg(lambda users: split.seen[users] @ weights)


def two_tower(split: Split, folder: Path) -> tuple[float, float]:
    """Its nDCG, and the seconds of its job."""

    def run(*arguments: str) -> None:
        command = [sys.executable, "-m", "trainer", *arguments, "--train_dir=run"]
        subprocess.run(command, cwd=folder, check=True, stderr=subprocess.DEVNULL)

    def vectors(table: str, keys: pd.Index) -> np.ndarray:
        pd.DataFrame({"id": keys}).to_csv(folder / "ids.csv", index=False)
        run("vectors", f"--table={table}", "--input=ids.csv", "--key=id", "--output=out.parquet")
        return np.stack(pd.read_parquet(folder / "out.parquet").vector)

    split.train.to_csv(folder / "pairs.csv", index=False)
    began = time.monotonic()
    run("--gin_file=retrieval.gin", "--gin.TRAIN_DATA=pairs.csv", "--gin.QUERY=0", "--gin.ITEM=1")
    secs = time.monotonic() - began
    queries, items = vectors("query", split.users), vectors("item", split.items)
    return split.ndcg(lambda users: queries[users] @ items[:, :-1].T + items[:, -1]), secs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.retrieval", description=__doc__)
    parser.add_argument("--retail", type=Path, help="a folder of Online Retail's daily files")
    parser.add_argument("--pairs", type=Path, help="a CSV file with the columns user and item")
    options = parser.parse_args()
    data = {"Factors": factors(), "Topics": topics()}
    if options.retail:
        data["Online Retail"] = retail(options.retail)
    if options.pairs:
        data[options.pairs.stem] = pd.read_csv(options.pairs)[["user", "item"]]
    print(
        "| Data | Training rows | `retrieval.gin` | EASE | Ratio | Seconds |\n" + "|---" * 6 + "|"
    )
    for name, pairs in data.items():
        split = Split(pairs)
        with tempfile.TemporaryDirectory() as folder:
            own, secs = two_tower(split, Path(folder))
        best = max(ease(split, penalty) for penalty in EASE_PENALTIES)
        cells = f"{len(split.train):,} | {own:.3f} | {best:.3f} | {own / best:.0%} | {secs:.0f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
