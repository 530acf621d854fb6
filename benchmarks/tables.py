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


def factorization(split: Split, seed: int) -> Iterator[tuple[str, float]]:
    """Matrix factorization, with the size, penalty and epoch that suit the held-out rows best."""
    valid, train = np.split(split.train, [len(split.train) // 5])
    choosing = Split(train, valid, "auc")
    tried = itertools.product([RANK, 2 * RANK, 4 * RANK], [0.01, 0.02, 0.04])
    scores = [
        (choosing.score(answer(valid)), split.score(answer(split.test)))
        for size, l2 in tried
        for answer in _epochs(train, size, l2, np.random.default_rng(seed))
    ]
    yield "factorization", max(scores)[1]


def _epochs(
    rows: np.ndarray, size: int, l2: float, random: np.random.Generator
) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    vectors = random.normal(0, 0.1, (USERS + ITEMS, size))
    squares, share = np.full_like(vectors, 0.1), rows[:, 2].mean()

    def answer(some: np.ndarray) -> np.ndarray:
        logits = (vectors[some[:, 0]] * vectors[USERS + some[:, 1]]).sum(1)
        clicked = 1 / (1 + np.exp(-logits - bias))
        return np.column_stack([1 - clicked, clicked])

    bias = np.log(share / (1 - share))
    for _ in range(30):
        for batch in np.array_split(random.permutation(rows), len(rows) // 1024):
            errors, places = answer(batch)[:, 1] - batch[:, 2], batch[:, :2] + [0, USERS]
            gradients = errors[:, None, None] * vectors[places[:, ::-1]] + l2 * vectors[places]
            np.add.at(squares, places, gradients**2)
            np.add.at(vectors, places, -0.3 * gradients / np.sqrt(squares[places]))
            bias -= errors.mean()
        yield answer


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
