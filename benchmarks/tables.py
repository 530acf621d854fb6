"""tabular.gin's defaults beside scikit-learn and a tuned model: `python -m benchmarks.tables`."""

import argparse
import csv
import dataclasses
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import sparse, special
from sklearn import compose, datasets, ensemble, linear_model, metrics, pipeline, preprocessing

USERS, ITEMS, CLICKS, RANK = 1000, 4000, 200_000, 4


@dataclasses.dataclass(frozen=True)
class Split:
    """Rows of cells, with the label last. `words` are the places of the columns of text."""

    train: np.ndarray
    test: np.ndarray
    metric: str
    words: Sequence[int] = ()

    def score(self, answers: np.ndarray) -> float:
        """`answers` are quantities, or each class's probability."""
        truth = self.test[:, -1].astype(float)
        if self.metric == "rmse":
            return float(metrics.root_mean_squared_error(truth, answers))
        if self.metric == "auc":
            return float(metrics.roc_auc_score(truth, answers[:, 1]))
        return float(metrics.accuracy_score(truth, answers.argmax(1)))

    def constant(self) -> float:
        labels = self.train[:, -1].astype(float)
        answer = labels.mean() if self.metric == "rmse" else np.bincount(labels.astype(int))
        return self.score(np.repeat([answer], len(self.test), 0))


def held_out(rows: np.ndarray, metric: str, seed: int) -> Split:
    test, train = np.split(np.random.default_rng(seed).permutation(rows), [len(rows) // 5])
    return Split(train, test, metric)


def bundled(load: Callable[..., Sequence[np.ndarray]], metric: str) -> Callable[[int], Split]:
    return lambda seed: held_out(np.column_stack(load(return_X_y=True)), metric, seed)


def adult(folder: Path) -> Split:
    def read(name: str) -> np.ndarray:
        lines = [line.split(", ") for line in (folder / name).read_text().splitlines()]
        return np.array([[*row[:-1], int(">" in row[-1])] for row in lines if row[1:]])

    return Split(read("adult.data"), read("adult.test"), "auc", [1, 3, 5, 6, 7, 8, 9, 13])


def clicks(seed: int) -> Split:
    """No user or item says anything alone."""
    random = np.random.default_rng(seed)
    users, items = (random.integers(count, size=CLICKS) for count in (USERS, ITEMS))
    tastes, traits = (random.normal(size=(count, RANK)) for count in (USERS, ITEMS))
    logits = (tastes[users] * traits[items]).sum(1) * 2 / np.sqrt(RANK) - 1
    rows = np.column_stack([users, items, logits > random.logistic(size=CLICKS)])
    return held_out(rows, "auc", seed)


def ours(split: Split, seed: int) -> float:
    """It chooses its weights on a fifth of the training rows, and never sees the test's."""
    with tempfile.TemporaryDirectory(prefix="trainer-benchmark-") as scratch:

        def run(*arguments: str) -> str:
            command = [sys.executable, "-m", "trainer", *arguments, "--train_dir=run"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=900)
            return sys.exit(done.stderr) if done.returncode else done.stdout

        header = [f"c{place}" for place in range(split.train.shape[1])]
        for name, rows in (("train", split.train), ("test", split.test)):
            with Path(scratch, f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([header, *rows.tolist()])
        run("--gin_file=tabular.gin", "--gin.TRAIN_DATA=train.csv", f"--gin.Trainer.seed={seed}")
        _, *answers = csv.reader(run("predict", "--input=test.csv").splitlines())
    found = np.array(answers, float)
    return split.score(found[:, 0] if split.metric == "rmse" else found[:, 1:])


def scikit_learn(split: Split, seed: int) -> Iterator[tuple[str, float]]:
    is_quantity, words = split.metric == "rmse", list(split.words)
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encode = compose.make_column_transformer(
        (one_hot, words), remainder=preprocessing.StandardScaler()
    )
    linear = linear_model.Ridge if is_quantity else linear_model.LogisticRegression
    kind = "Regressor" if is_quantity else "Classifier"
    boosting = getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=seed)
    for name, model in (("linear", linear(max_iter=1000)), ("boosting", boosting)):
        fitted = pipeline.make_pipeline(encode, model)
        fitted.fit(split.train[:, :-1], split.train[:, -1].astype(float))
        answer = fitted.predict if is_quantity else fitted.predict_proba
        yield name, split.score(answer(split.test[:, :-1]))


def factorization(split: Split, _: int) -> Iterator[tuple[str, float]]:
    """Logistic matrix factorization, with the size and penalty that a held-out fifth prefers."""
    valid, train = np.split(split.train, [len(split.train) // 5])
    fits = {key: _fit(train, *key) for key in itertools.product([RANK, 2 * RANK], [1, 2, 3, 4, 6])}
    best = max(fits, key=lambda key: Split(train, valid, "auc").score(fits[key](valid)))
    yield "factorization", split.score(fits[best](split.test))
    yield "factorization, refitted on all rows", split.score(_fit(split.train, *best)(split.test))


def _fit(rows: np.ndarray, size: int, l2: float) -> Callable[[np.ndarray], np.ndarray]:
    """By Newton's steps, for the users and the items in turn."""
    sides = [np.random.default_rng(n).normal(0, 0.1, (n, size)) for n in (USERS, ITEMS)]
    owners = [sparse.csr_array((np.ones(len(rows)), (ids, range(len(rows))))) for ids in rows.T[:2]]
    bias = 0.0

    def answer(some: np.ndarray) -> np.ndarray:
        clicked = special.expit((sides[0][some[:, 0]] * sides[1][some[:, 1]]).sum(1) + bias)
        return np.column_stack([1 - clicked, clicked])

    for own in [0, 1] * 30:
        chances, others = answer(rows), sides[1 - own][rows[:, 1 - own]]
        errors, slopes = chances[:, 1] - rows[:, 2], chances.prod(1)
        outer = ((slopes[:, None] * others)[:, :, None] * others[:, None]).reshape(len(rows), -1)
        hessians = (owners[own] @ outer).reshape(-1, size, size) + l2 * np.eye(size)
        gradients = owners[own] @ (errors[:, None] * others) + l2 * sides[own]
        sides[own] -= np.linalg.solve(hessians, gradients[..., None])[..., 0]
        bias -= errors.sum() / slopes.sum()
    return answer


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--adult", type=Path, help="folder of adult.data and adult.test")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="tables, by name")
    options = parser.parse_args()
    tables = {
        "cancer": bundled(datasets.load_breast_cancer, "auc"),
        "wine": bundled(datasets.load_wine, "accuracy"),
        "diabetes": bundled(datasets.load_diabetes, "rmse"),
        **({"adult": lambda _: adult(options.adult)} if options.adult else {}),
        "clicks": clicks,
    }
    for name in options.only or tables:
        peers, rounds = factorization if name == "clicks" else scikit_learn, []
        for seed in range(options.seeds):
            split = tables[name](seed)
            own = {"trainer": ours(split, seed), "constant": split.constant()}
            rounds.append(own | dict(peers(split, seed)))
        for who in rounds[0]:
            scores = [round(each[who], 4) for each in rounds]
            line = f"{name} {split.metric}, {who}: {np.mean(scores):.4f} {json.dumps(scores)}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
