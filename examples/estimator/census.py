"""A wide-and-deep network for UCI Adult, and its input. before.py and after.py both use them."""

import tensorflow.compat.v1 as tf

fc = tf.feature_column
NAMES = [
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours", "country", "income"),
]
NUMBERS = ["age", "fnlwgt", "education_num", "capital_gain", "capital_loss", "hours"]
RELATIONSHIPS = ["Husband", "Not-in-family", "Other-relative", "Own-child", "Unmarried", "Wife"]


def input_fn(path, batch_size=128):
    def parse(lines):
        defaults = [[0.0] if name in NUMBERS else [""] for name in NAMES]
        cells = tf.io.decode_csv(tf.strings.regex_replace(lines, ", ", ","), defaults)
        features = dict(zip(NAMES, cells, strict=True))
        del features["fnlwgt"]
        is_rich = tf.strings.regex_full_match(features.pop("income"), r">50K\.?")
        return features, tf.cast(is_rich, tf.float32)

    lines = tf.data.TextLineDataset(path)
    rows = lines.filter(lambda line: tf.strings.regex_full_match(line, ".*,.*"))
    return rows.batch(batch_size).map(parse)


def columns():
    age = fc.numeric_column("age")
    ages = fc.bucketized_column(age, [18, 25, 30, 35, 40, 45, 50, 55, 60, 65])
    gains = fc.bucketized_column(fc.numeric_column("capital_gain"), [1, 3000, 5000, 7000, 10000])
    losses = fc.bucketized_column(fc.numeric_column("capital_loss"), [1, 1800, 2000, 2300])
    relationship = fc.categorical_column_with_vocabulary_list("relationship", RELATIONSHIPS)
    hashed = [
        fc.categorical_column_with_hash_bucket(name, 200)
        for name in ("workclass", "education", "marital_status", "occupation", "country")
    ]
    crosses = [
        fc.crossed_column(["education", "occupation"], 1000),
        fc.crossed_column([ages, "marital_status"], 1000),
    ]
    wide = [ages, gains, losses, relationship, *hashed, *crosses]
    deep = [fc.numeric_column(name) for name in ("age", "education_num", "hours")]
    deep += [fc.indicator_column(relationship), *(fc.embedding_column(c, 8) for c in hashed)]
    return wide, deep


def network(features, training):
    wide, deep = columns()
    with tf.variable_scope("deep"):
        net = fc.input_layer(features, deep)
        net = tf.layers.batch_normalization(net, momentum=0.9, training=training)
        for index, units in enumerate([64, 32]):
            net = tf.layers.dense(net, units, tf.nn.relu)
            tf.summary.scalar(f"zeros_{index}", tf.nn.zero_fraction(net))
            net = tf.layers.dropout(net, 0.1, training=training)
        deep_logits = tf.layers.dense(net, 1)
    with tf.variable_scope("wide"):
        wide_logits = fc.linear_model(features, wide)
    logits = (wide_logits + deep_logits)[:, 0]
    tf.summary.histogram("logits", logits)
    tf.identity(tf.reduce_mean(tf.sigmoid(logits)), name="mean_prediction")
    return logits
