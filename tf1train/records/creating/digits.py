"""The demo's data, in the schema of the mnist recipe.

It is the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak (CC BY 4.0), which
scikit-learn carries.
"""

from pathlib import Path
from typing import Dict

import numpy as np
from PIL import Image

from tf1train.errors import SetupError
from tf1train.packages import PIP
from tf1train.records.creating.writing import Output

_HELD_OUT = 360
_SAMPLES = 5


def write_digits(folder: Path) -> Dict[Path, int]:
    """Writes train.tfrecords and test.tfrecords, and returns a few held-out pictures with their labels."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SetupError(f"the demo's digits come with scikit-learn. Run: {PIP} install scikit-learn") from None
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    small, labels = (digits.images[order] * 255 / 16).astype(np.uint8), digits.target[order]
    pictures = [Image.fromarray(each).resize((28, 28), Image.BILINEAR) for each in small]
    records = [{"image_raw": [each.tobytes()], "label": label} for each, label in zip(pictures, labels[:, None])]
    sets = {"train": records[_HELD_OUT:], "test": records[:_HELD_OUT]}
    Output(folder, overwrite=True, suffix=".tfrecords").write(sets, iter, lambda _: 0, {})
    samples = {folder / f"digit-{number}.png": labels[number] for number in range(_SAMPLES)}
    for picture, path in zip(pictures, samples):
        picture.save(path)
    return samples
