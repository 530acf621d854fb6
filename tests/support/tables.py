"""A small table with a column of each kind, and ways to save it."""

HEADER = ["age", "town", "price", "tags", "day", "bought"]
TOWNS = ["Zürich", "New York", "", "Köln"]
TAGS = ["red|green", "blue", "", "green|blue|red", "red", "blue|red", "green|red", "green"]
ROWS = [
    [
        "" if i == 5 else str(20 + i % 9),
        TOWNS[i % 4],
        f"{i * 137.25 - 50:.2f}",
        TAGS[i % 8],
        f"2024-03-{1 + i % 28:02d}",
        ["no", "yes"][i % 3 == 0],
    ]
    for i in range(40)
]


def text(rows=ROWS, header=HEADER, separator=",", cell=lambda column, value: value):
    lines = [[cell(i, value) for i, value in enumerate(row)] for row in rows]
    return "".join(separator.join(line) + "\n" for line in [*filter(None, [header]), *lines])


def save(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
