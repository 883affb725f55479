"""Writes Fashion-MNIST (Zalando Research, MIT licence) in the cifar10 recipe's schema.

Usage: python examples/fashion_mnist.py IDX_FOLDER OUTPUT_FOLDER
Debian's dataset-fashion-mnist package has the idx files in /usr/share/datasets/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for part, name in [("train", "train.tfrecords"), ("t10k", "eval.tfrecords")]:
        images = read_idx(source / f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
        labels = read_idx(source / f"{part}-labels-idx1-ubyte.gz", 8)
        padded = np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)]).repeat(3, axis=1)
        with tf.io.TFRecordWriter(str(target / name)) as writer:
            for image, label in zip(padded, labels):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(image.tobytes())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
        print(f"wrote {len(labels):,} records to {target / name}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
