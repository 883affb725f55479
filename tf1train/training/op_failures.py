"""A failing op as an error that names it, and the line that made it."""

import contextlib
from typing import Iterator

from tf1train.errors import DataError, ModelError
from tf1train.runtime import cause_of, tf


@contextlib.contextmanager
def failing_ops_as_model_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise op_failure(error) from None


def op_failure(error: tf.errors.OpError) -> Exception:
    name = f"the op {error.node_def.name} ({error.node_def.op})" if error.node_def else "an op"
    frames = [frame for frame in error.op.traceback if "tensorflow_core" not in frame[0]] if error.op else []
    origin = f"It was made at {frames[-1][0]}, line {frames[-1][1]}." if frames else ""
    if isinstance(error, tf.errors.DataLossError):
        return DataError(
            f"{name} met damaged data: {cause_of(error)}", f"{origin} Find it with: tf1train records verify"
        )
    return ModelError(f"{name} failed: {cause_of(error)}", origin)
