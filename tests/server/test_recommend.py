"""`recommend` and `:recommend`, against a sort of the vectors that stock TensorFlow gives."""

import numpy as np
import pandas as pd
import pytest

from tests.support.server import Server, exported
from trainer.serving.recommend import ranking

FLAGS = ["--gin_file=retrieval.gin", "--gin.TRAIN_DATA=bought/", "--gin.Trainer.epochs=1"]


def best(queries, items, top, excluded=()):
    scores = np.float64(queries) @ np.float64(items).T
    for pair in excluded:
        scores[pair] = -np.inf
    order = np.argsort(-scores, 1, kind="stable")[:, :top]
    return order, np.take_along_axis(scores, order, 1)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_give_what_one_sort_does(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_SCORES", 700)
    random = np.random.default_rng(seed)
    # Whole numbers make many ties.
    queries, items = (random.integers(-3, 4, (n, 3)).astype("f") for n in (7, 500))
    top, excluded = [1, 5, 150, 600][seed], random.integers([7, 500], size=(300, 2))
    found = ranking.top_items(queries, items, top, ranking.Pairs(*excluded.T))
    order, scores = best(queries, items, top, map(tuple, excluded))
    np.testing.assert_equal(found.scores, scores)
    np.testing.assert_equal(found.items, np.where(np.isfinite(scores), order, -1))


def write(shell, name, **columns):
    (shell.folder / "bought").mkdir(exist_ok=True)
    pd.DataFrame(columns).to_csv(shell.folder / ".draft", index=False)
    (shell.folder / ".draft").rename(shell.folder / name)


def vectors(shell, role, **columns):
    return exported(max((shell.train_dir / "export").iterdir()), role, **columns)[role]


@pytest.mark.slow
def test_the_command_and_the_server_agree_with_a_sort(shell):
    random = np.random.default_rng(0)
    users, products = random.integers(30, size=600), random.integers(50, size=600)
    towns = [f"t{user % 3}" for user in users]
    write(shell, "bought/1.csv", town=towns, user=users, product=[f"={p}" for p in products])
    shell.run(*FLAGS, "--gin.QUERY=['user','town']", "--gin.ITEM=product")
    asked = {"user": ["3", "007", "5"], "town": ["t0", "t1", "t2"]}
    names = ["new", *(f"={number}" for number in range(50))]
    write(shell, "users.csv", **asked, ref=[" a ", "b", "c"])
    write(shell, "products.csv", product=[*names, "=1"], price=1)
    bought = [(row, p + 1) for row, user in ((0, 3), (2, 5)) for p in products[users == user]]
    queries, items = vectors(shell, "query", **asked), vectors(shell, "item", product=names)
    order, scores = best(queries, items, 5, bought)

    flags = ["recommend", "--input=users.csv", "--items=products.csv"]
    shell.run(*flags, "--top=5", "--exclude=bought/", "--key=ref", "--output=top.parquet")
    found = pd.read_parquet(shell.folder / "top.parquet")
    assert list(found) == ["ref", "user", "town", "rank", "product", "score"]
    assert found.iloc[::5, :2].values.tolist() == [[" a ", "3"], ["b", "007"], ["c", "5"]]
    assert list(found["rank"]) == [1, 2, 3, 4, 5] * 3
    assert list(found["product"]) == [names[item] for item in order.ravel()]
    np.testing.assert_allclose(found["score"], scores.ravel(), atol=1e-6)
    lines = shell.run(*flags, "--top=99").stdout.splitlines()
    assert len(lines) == 1 + 3 * 51 and lines[1].split(",")[3].startswith("'=")
    assert lines[51].startswith("3,t0,51,new,")
    assert "no column 'product'" in shell.refused(*flags, "--exclude=users.csv")

    assert "no column 'product'" in shell.refused(
        "serve", "--items=users.csv", "--port=0", "--grpc_port=0"
    )
    server = Server(shell, "--items=products.csv")
    rows = pd.DataFrame(asked).to_dict("records")
    exclude = [[names[item] for row, item in bought if row == own] + ["gone"] for own in range(3)]
    replies = server.answer("recommend", instances=rows, top=5, exclude=exclude)
    assert [item for reply in replies for item in reply["items"]] == list(found["product"])
    np.testing.assert_allclose([reply["scores"] for reply in replies], scores, atol=1e-6)
    for bad in (
        {"top": 0},
        {"top": "5"},
        {"top_k": 5},
        {"exclude": [[]]},
        {"exclude": [[{}], [], []]},
    ):
        assert server.call("recommend", instances=rows, **bad).status == 400
    write(shell, "products.csv", product=names[:3])
    server.wait_until(lambda: len(server.answer("recommend", instances=rows)[0]["items"]) == 3)


@pytest.mark.slow
def test_a_large_catalogue_is_searched_with_a_measured_recall_and_fresh_scores(shell):
    count, random = 101_000, np.random.default_rng(0)
    write(shell, "bought/1.csv", user=random.integers(64, size=count), product=range(count))
    settings = ["--gin.Trainer.follow_secs=0.1", "--gin.Trainer.update_secs=5"]
    shell.start(*FLAGS, *settings, "--gin.QUERY=user", "--gin.ITEM=product")
    server = Server(shell, "--items=bought/1.csv")
    server.wait_for_step(198)
    users, names = [*map(str, range(64))], [*map(str, range(count))]
    server.answer("recommend", instances=users)
    server.command.wait_for_text("searched with faiss")
    write(shell, "bought/2.csv", user=range(64), product=range(64))
    server.wait_for_step(199)
    first = server.answer("recommend", instances=users[:1], top=1)[0]["items"]
    replies = server.answer("recommend", instances=users, exclude=[first, *[[]] * 63])
    assert first[0] not in replies[0]["items"]

    shell.run("export")
    queries, items = vectors(shell, "query", user=users), vectors(shell, "item", product=names)
    found = np.array([reply["items"] for reply in replies], int)
    scores = np.einsum("qw,qkw->qk", queries, items[found])
    np.testing.assert_allclose([reply["scores"] for reply in replies], scores, atol=1e-5)
    exact = best(queries, items, 20)[0]

    def is_near_exact():
        replies = server.answer("recommend", instances=users)
        found = np.array([reply["items"] for reply in replies], int)
        recall = np.mean([np.isin(*pair) for pair in zip(exact, found, strict=True)])
        return recall > 0.97 and abs(server.metric("recommend_recall") - recall) < 0.01

    server.wait_until(is_near_exact)
