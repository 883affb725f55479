"""One worker's training graph, up to its gradient: input, towers, their mean."""

import weakref
from dataclasses import dataclass
from typing import Any, Callable, List, MutableMapping, Optional, Sequence, Tuple, Union

from tf1train.cluster.devices import Devices
from tf1train.errors import ModelError, UsageError
from tf1train.inputs.records import Records
from tf1train.inputs.staging import Staging
from tf1train.runtime import tf
from tf1train.training.batches import Data, flat_tensors, input_tensors, split_batch, static_batch_size
from tf1train.training.graph_walks import ancestors, assignments
from tf1train.training.model import Model, ModelFn, build_model
from tf1train.wording import first_few

Gradient = Union[tf.Tensor, tf.IndexedSlices]

EXAMPLES_SEEN = "tf1train/examples_seen"
NOT_FINITE = "tf1train: the loss is not finite"

_epoch_makers: MutableMapping[tf.Graph, Callable[[], tf.Tensor]] = weakref.WeakKeyDictionary()


def current_epoch() -> tf.Tensor:
    """The epochs trained so far, as a float, for a learning-rate schedule. It is 0 outside training.

    It counts examples, so it stays right when a job resumes with another batch size or number of workers.
    """
    maker = _epoch_makers.get(tf.get_default_graph())
    return maker() if maker else tf.constant(0.0)


@dataclass
class TrainingGraph:
    global_step: tf.Variable
    examples_seen: tf.Variable
    batch_size: int  # 1 where the input does not say.
    inputs: List[tf.Tensor]
    input_wait: tf.Tensor  # Seconds of this step.
    drop_staged: List[tf.Operation]
    loss: tf.Tensor
    optimizer: tf.train.Optimizer
    gradients: List[Tuple[Gradient, tf.Variable]]
    update_ops: List[tf.Operation]
    # Done once the batch and the gradients are; fails if the loss is not finite. Nothing is applied before it.
    computed: tf.Operation
    model_variables: List[tf.Variable]
    summaries: Optional[tf.Tensor]


def build_training_graph(model_fn: ModelFn, data: Data, devices: Devices) -> TrainingGraph:
    with tf.device(devices.hub):
        global_step = tf.train.get_or_create_global_step()
        examples_seen = tf.Variable(0, dtype=tf.int64, trainable=False, name=EXAMPLES_SEEN)
    with tf.device(devices.host):
        asked = tf.timestamp()
        if isinstance(data, Records) and devices.stages_input:
            batch_size: Optional[int] = data.batch_size
            staging = _staging(data, devices)
            shares = [_on(tower, data._normalised, share) for tower, share in zip(devices.towers, staging.shares)]
            inputs, refill, new_session = flat_tensors(staging.shares), [staging.refill], staging.clear
        else:
            batch = input_tensors(data, training=True)
            batch_size = data.batch_size if isinstance(data, Records) else static_batch_size(batch)
            shares = split_batch(batch, batch_size, len(devices.towers))
            inputs, refill, new_session = flat_tensors(batch), [], []
        with tf.control_dependencies([asked, *inputs, *refill]):
            arrived = tf.timestamp()
        input_wait = arrived - asked

    def epoch() -> tf.Tensor:
        if not isinstance(data, Records):
            raise UsageError("current_epoch() needs a Records to count", "Schedule by the global step instead.")
        return tf.cast(examples_seen, tf.float32) / data._epoch_size()

    _epoch_makers[tf.get_default_graph()] = epoch
    try:
        towers = [_Tower(model_fn, share, devices, index) for index, share in enumerate(shares)]
    finally:
        del _epoch_makers[tf.get_default_graph()]

    if not refill:  # Or a busy executor might look at the clock only when the step is over.
        for op in {op for tensor in inputs for op in tensor.consumers() if op._id > arrived.op._id}:
            if op._get_control_flow_context() is None:
                op._add_control_input(arrived.op)

    first = towers[0]
    with devices.on_tower(0):
        loss = _mean([tf.cast(tower.model.loss, tf.float32) for tower in towers])
        by_variable = zip(*(tower.gradients for tower in towers))
        gradients = [(_mean([gradient for gradient, _ in pairs]), pairs[0][1]) for pairs in by_variable]

        finite = tf.raw_ops.Assert(condition=tf.is_finite(loss), data=[NOT_FINITE, loss])
        computed = tf.group(finite, input_wait, *flat_tensors([gradient for gradient, _ in gradients]))
    with tf.device(devices.host):
        summaries = tf.summary.merge(first.summaries) if first.summaries else None
    return TrainingGraph(
        global_step=global_step,
        examples_seen=examples_seen,
        batch_size=batch_size or 1,
        inputs=inputs,
        input_wait=input_wait,
        drop_staged=new_session,
        loss=loss,
        optimizer=first.model.optimizer,
        gradients=gradients,
        update_ops=first.update_ops,
        computed=computed,
        model_variables=[
            each for each in tf.global_variables() if each is not global_step and each is not examples_seen
        ],
        summaries=summaries,
    )


def _staging(data: Records, devices: Devices) -> Staging:
    dequeue = data._queue_for_devices(pinned=devices.gpus > 0)

    def next_shares() -> List[Any]:
        shares = split_batch(dequeue(), data.batch_size, len(devices.towers))
        return [_on(tower, data._decoded, share) for tower, share in zip(devices.towers, shares)]

    return Staging(next_shares, devices.towers)


def _on(device: str, build: Callable[[Any], Any], batch: Any) -> Any:
    with tf.device(device):
        return build(batch)


class _Tower:
    """One copy of the model. Only the first one's batch-norm updates and summaries are run."""

    def __init__(self, model_fn: ModelFn, batch: Any, devices: Devices, index: int) -> None:
        known = len(tf.trainable_variables())
        shared = tf.variable_scope(tf.get_variable_scope(), reuse=index > 0, auxiliary_name_scope=False)
        graph = tf.get_default_graph()
        # Or tf.losses.get_total_loss() would add up the earlier towers' losses too.
        graph.clear_collection(tf.GraphKeys.LOSSES)
        with devices.on_tower(index), shared, tf.name_scope(f"tower_{index}" if index else ""):
            self.model: Model = build_model(model_fn, batch, training=True)
            if index > 0 and len(tf.trainable_variables()) > known:
                names = [each.op.name for each in tf.trainable_variables()[known:]]
                raise ModelError(
                    f"tower {index} made variables of its own: {first_few(names, 3, ', ')}",
                    "Towers share variables by name, so make them with tf.get_variable, tf.layers or slim.",
                )
            self.gradients = self._compute_gradients()
        self.update_ops = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        self.update_ops += self._unlisted_batch_norm_updates()
        self.summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)

    def _unlisted_batch_norm_updates(self) -> List[tf.Operation]:
        """Keras layers keep theirs out of UPDATE_OPS."""
        listed = [getattr(each, "op", each) for each in [self.model.loss, *self.update_ops]]
        run_anyway = ancestors(listed, with_control_inputs=True)
        statistics = [
            each for each in tf.global_variables() if each.op.name.endswith(("moving_mean", "moving_variance"))
        ]
        updates = [op for each in statistics for op in assignments(each) if op.type.startswith("AssignSub")]
        return [op for op in updates if op not in run_anyway and op.graph.is_fetchable(op)]

    def _compute_gradients(self) -> List[Tuple[Gradient, tf.Variable]]:
        optimizer = self.model.optimizer
        if not isinstance(optimizer, tf.train.Optimizer):
            raise ModelError(f"training needs a tf.train.Optimizer, and the model's is {optimizer!r}")
        if isinstance(optimizer, tf.train.SyncReplicasOptimizer):
            raise ModelError("the optimizer is a SyncReplicasOptimizer", "Give the plain one, and --sync_replicas.")
        pairs = optimizer.compute_gradients(self.model.loss) if tf.trainable_variables() else []
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not pairs:
            raise ModelError("the loss depends on no trainable variable", "Check that it is computed from the network.")
        return pairs


def _mean(values: Sequence[Gradient]) -> Gradient:
    if len(values) == 1:
        return values[0]
    if all(isinstance(value, tf.IndexedSlices) for value in values):
        rows = tf.concat([value.values for value in values], 0) / len(values)
        return tf.IndexedSlices(rows, tf.concat([value.indices for value in values], 0), values[0].dense_shape)
    return tf.add_n(list(values)) / len(values)
