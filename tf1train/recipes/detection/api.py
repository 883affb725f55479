"""Importing the Object Detection API, which the user installs."""

import contextlib
from typing import Iterator

from tf1train import packages
from tf1train.errors import SetupError


@contextlib.contextmanager
def importing() -> Iterator[None]:
    packages.check_protobuf()
    try:
        yield
    except ImportError as error:
        missing = "is not installed" if error.name == "object_detection" else f"cannot be imported: {error}"
        raise SetupError(
            f"the Object Detection API {missing}",
            f"Run: {packages.INSTALL_DETECTION}\n"
            "Or put your own build of tensorflow/models/research, and its slim folder, on PYTHONPATH.",
        ) from None
