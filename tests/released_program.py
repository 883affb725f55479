"""A user's program, written against the first release. It never changes: the kept job directories are its."""

import tensorflow.compat.v1 as tf

import tf1train


class Kept(tf1train.Recipe):
    flags = [tf1train.Flag("units", 3, "units in the hidden layer")]

    def features(self):
        return {
            "image": tf1train.RawImage((4, 4, 1), pad=1, crop="random", flip=True, mean=128, std=128),
            "label": tf1train.Label(2),
        }

    def model(self, batch, training):
        hidden = tf.layers.dense(tf.layers.flatten(batch["image"]), self.options.units, tf.tanh)
        logits = tf.layers.dense(hidden, 2)
        return tf1train.Model(
            loss=tf.losses.sparse_softmax_cross_entropy(batch["label"], logits),
            optimizer=tf.train.MomentumOptimizer(0.2 / (1 + tf1train.current_epoch()), 0.9),
            metrics={"accuracy": tf.equal(tf.argmax(logits, 1), batch["label"])},
            outputs={"logits": logits},
        )
