"""A model of your own, on the digits that `tf1train demo` writes. Run it either way:

    python examples/small_convnet.py
    tf1train --model=examples.small_convnet:model --train_data=out/demo/train.tfrecords \
        --eval_data=out/demo/test.tfrecords --job_dir=out/convnet --train_steps=300
"""

import tensorflow.compat.v1 as tf

import tf1train

features = {
    "image_raw": tf1train.RawImage(shape=(28, 28), pad=2, crop="random", mean=128, std=128),
    "label": tf1train.Label(10),
}


def model(batch: dict, training: bool) -> tf1train.Model:
    x = tf.layers.conv2d(batch["image_raw"], 16, 5, strides=2, activation=tf.nn.relu)
    x = tf.layers.conv2d(x, 32, 3, strides=2, activation=tf.nn.relu)
    logits = tf.layers.dense(tf.layers.dropout(tf.layers.flatten(x), 0.2, training=training), 10)
    digit = tf.argmax(logits, 1)
    return tf1train.Model(
        loss=tf.losses.sparse_softmax_cross_entropy(batch["label"], logits),
        optimizer=tf.train.AdamOptimizer(0.003),
        metrics={"accuracy": tf.equal(digit, batch["label"])},
        outputs={"digit": digit},
    )


if __name__ == "__main__":
    data = tf1train.Records("out/demo/train.tfrecords", features, batch_size=32)
    held_out = tf1train.Records("out/demo/test.tfrecords", features, batch_size=100)
    print(tf1train.train(model, data, eval_data=held_out, job_dir="out/convnet", steps=300))
