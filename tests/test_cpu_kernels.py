"""The fast CPU kernels beside TensorFlow's own, on seeded random cases."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same_variables, example, run, run_json, variables_in, write_records

from tf1train import ops
from tf1train.runtime import tf


def run_both(fetches, feeds):
    """The stock results, ours, and the nodes that got our kernels."""
    results = []
    for is_fast in (False, True):
        config, metadata = tf.ConfigProto(), tf.RunMetadata()
        config.graph_options.rewrite_options.min_graph_nodes = -1
        if is_fast:
            ops.use_fast_kernels(config)
        with tf.Session(config=config) as session:
            session.run(tf.global_variables_initializer())
            results.append(session.run(fetches, feeds, tf.RunOptions(output_partition_graphs=True), metadata))
    return (*results, [node for part in metadata.partition_graphs for node in part.node if "_kernel" in node.attr])


def assert_close(ours, stock, tolerance=2e-5):
    for found, expected in zip(tf.nest.flatten(ours), tf.nest.flatten(stock)):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max(initial=1))


class Case:
    def __init__(self, seed):
        self.random, self.feeds = np.random.RandomState(seed), {}

    def fed(self, shape, mean=0.0, dtype=tf.float32):
        tensor = tf.placeholder(dtype, shape)
        self.feeds[tensor] = self.random.normal(mean, 1, shape)
        return tensor

    def with_gradients(self, output, inputs):
        return [output, *tf.gradients(output, inputs, self.fed(output.shape.as_list(), dtype=output.dtype))]

    def channels(self):
        return int(self.random.choice([1, 3, 8, 16, 17, 32, 40, 64]))


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


@pytest.mark.parametrize("seed", range(4))
def test_convolutions_and_their_gradients(seed):
    case, fetches = Case(seed), []
    draw = case.random.randint
    for _ in range(25):
        window, channels, strides = list(draw(1, 6, 2)), case.channels(), [1, *draw(1, 4, 2), 1]
        x = case.fed([draw(1, 4), *(window + draw(0, 14, 2)), channels])
        padding = ["SAME", "VALID", [[0, 0], *(list(draw(0, side, 2)) for side in window), [0, 0]]][draw(3)]
        kernel = case.fed([*window, channels, case.channels()])
        fetches.append(case.with_gradients(tf.nn.conv2d(x, kernel, strides, padding), [x, kernel]))
        kernel = case.fed([*window, channels, int(case.random.choice([1, 1, 2]))])
        made = tf.nn.depthwise_conv2d(x, kernel, [1, strides[1], strides[1], 1], ["SAME", "VALID"][draw(2)])
        fetches.append(case.with_gradients(made, [x, kernel]))
    stock, ours, fast = run_both(fetches, case.feeds)
    assert_close(ours, stock)
    assert len(fast) == 25 * 6


def test_dilated_convolutions_equal_the_stock_way_round_by_space_to_batch():
    """The stock CPU kernels have no gradient for dilations."""
    case, direct, round_about = Case(0), [], []
    for _ in range(12):
        rates, channels = list(case.random.randint(1, 4, 2)), case.channels()
        x, kernel = case.fed([2, 11, 13, channels]), case.fed([3, 2, channels, case.channels()])
        padding = case.random.choice(["SAME", "VALID"])
        one = tf.nn.conv2d(x, kernel, [1] * 4, padding, dilations=[1, *rates, 1])
        other, slope = tf.nn.convolution(x, kernel, padding, dilation_rate=rates), case.fed(one.shape.as_list())
        direct.append([one, *tf.gradients(one, [x, kernel], slope)])
        round_about.append([other, *tf.gradients(other, [x, kernel], slope)])
    stock, ours, _ = run_both(round_about, case.feeds)
    assert_close(ours, stock)
    config = tf.ConfigProto()
    ops.use_fast_kernels(config)
    with tf.Session(config=config) as session:
        assert_close(session.run(direct, case.feeds), stock)


@pytest.mark.parametrize("instructions", ["AVX2", pytest.param("AVX", marks=pytest.mark.slow)])
def test_convolutions_on_older_processors(instructions, monkeypatch):
    """oneDNN has other kernels for them, and reads this limit once in a process."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", instructions)
    chosen = "test_convolutions_and_their_gradients or test_dilated_convolutions"
    subprocess.run([sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen], check=True)


@pytest.mark.parametrize("activation", [tf.identity, tf.nn.relu, tf.nn.relu6])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_its_gradients_and_moving_statistics(activation, training):
    case, fetches = Case(1), []
    for shape in [[1, 1, 1, 4], [9, 31, 30, 16], *([*case.random.randint(2, 7, 3), case.channels()] for _ in range(8))]:
        x, initial = case.fed(shape, mean=case.random.choice([0, 3])), tf.constant_initializer
        scales, offsets = (initial(case.random.normal(0, 3, shape[3])) for _ in range(2))
        layer = tf.layers.BatchNormalization(3, 0.5, gamma_initializer=scales, beta_initializer=offsets, fused=True)
        fetches.append(case.with_gradients(activation(layer(x, training)), [x, *layer.trainable_weights]))
        with tf.control_dependencies(layer.updates):
            fetches.append([each.read_value() for each in layer.non_trainable_weights])
    stock, ours, fast = run_both(fetches, case.feeds)
    assert_close(ours, stock, 1e-4)
    assert len(fast) == 20 and all(("_tf1train_clip" in node.attr) == (activation is not tf.identity) for node in fast)


@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6])
def test_residual_sums_and_their_gradients(activation):
    case, fetches = Case(2), []
    for shape, other in [([3, 70, 70, 5], [3, 70, 70, 5]), ([4, 7], [7]), ([5], [5]), ([0, 2], [0, 2])]:
        x, shortcut = case.fed(shape, mean=2), case.fed(other, mean=1)
        block = activation(x + shortcut)
        fetches.append(case.with_gradients(activation(tf.sin(block) + block), [x, shortcut]))
    stock, ours, fast = run_both(fetches, case.feeds)
    assert_close(ours, stock)
    assert {node.op for node in fast} >= {"AddN", "AddV2"}


def test_a_large_mean_does_not_drown_the_variance_and_a_nan_is_not_clipped_away():
    case = Case(0)
    x = case.fed([8, 40, 40, 2], mean=3000)
    case.feeds[x][3, 3, 3, 1] = np.nan
    y, _, variance = tf.nn.fused_batch_norm(x, [1.0, 1.0], [0.0, 0.0])
    _, (y, variance), _ = run_both([tf.nn.relu6(y), tf.identity(variance)], case.feeds)
    assert variance[0] == pytest.approx(np.var(case.feeds[x][..., 0], ddof=1), rel=1e-4) and np.isnan(y[..., 1]).all()


def test_what_is_fetched_or_shared_is_not_fused_and_other_types_stay_stock():
    case = Case(0)
    x, wide = case.fed([2, 5, 5, 3]), case.fed([2, 5, 5, 3], dtype=tf.float64)
    fetched, shared = (tf.nn.fused_batch_norm(x, [scale] * 3, [0.0] * 3)[0] for scale in (1.0, 2.0))
    fetches = [fetched, tf.nn.relu(fetched), case.with_gradients(tf.nn.relu(shared) + shared, [x])]
    fetches.append(tf.nn.conv2d(wide, case.fed([3, 3, 3, 2], dtype=tf.float64), [1] * 4, "SAME"))
    fetches.append(tf.nn.conv2d(case.fed([0, 5, 5, 3]), case.fed([3, 3, 3, 2]), [1] * 4, "SAME"))
    stock, ours, fast = run_both(fetches, case.feeds)
    assert_close(ours, stock)
    assert all(node.attr["T"].type == tf.float32 for node in fast)
    assert not any("_tf1train_clip" in node.attr for node in fast if "BatchNorm" in node.op)


def test_non_max_suppression_chooses_the_same_boxes_also_among_ties():
    random, fetches, feeds = np.random.RandomState(0), [], {}
    for count in [0, 1, *random.randint(2, 400, 30)]:
        boxes, scores = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
        corners = random.randint(0, 7, (count, 4)) + [0, 0, 0.5, 0.5] * np.array(count % 5 > 0)  # Some have no area.
        feeds.update({boxes: corners, scores: random.randint(0, 20, count)})
        limits = random.randint(1, 300), *map(float, map(random.choice, [[0.25, 0.5, 0.99, 1, 0], [-np.inf, 3]]))
        fetches.append(tf.image.non_max_suppression(boxes, scores, *limits))
    stock, ours, fast = run_both(fetches, feeds)
    assert [list(each) for each in ours] == [list(each) for each in stock] and len(fast) == len(fetches)


@pytest.mark.slow
def test_a_recipe_resumes_exactly_learns_as_with_stock_kernels_and_is_profiled():
    pixels = np.random.RandomState(0).randint(0, 100, (40, 3072), np.uint8)
    write_records("data", [example(image=(pixels[n] + 150 * (n % 2)).tobytes(), label=n % 2) for n in range(40)])
    flags = ["--model=cifar10", "--num_layers=8", "--train_data=data", "--eval_data=data", "--batch_size=8"]
    flags += ["--batch_norm_decay=0.5", "--learning_rate=0.02", "--train_steps=12"]
    run(*flags, "--job_dir=resumed", "--train_steps=5")
    said = run(*flags, "--job_dir=resumed", "--profile_steps=2").stderr
    fast, stock = (run_json(*flags, f"--job_dir={kind}", f"--cpu_kernels={kind}") for kind in ("fast", "stock"))
    assert_same_variables(variables_in("resumed"), variables_in("fast"), 0)
    assert fast["accuracy"] == stock["accuracy"] == 1 and fast["loss"] == pytest.approx(stock["loss"], rel=0.05)
    assert (
        b"_kernel" not in Path("fast/model.ckpt-12.meta").read_bytes() + Path("fast/export/saved_model.pb").read_bytes()
    )

    assert "profile of 2 steps" in said and "waiting for input" in said and "Conv2DBackpropFilter x 7" in said
    events = json.loads(Path("resumed/timeline.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Conv2D" for event in events) == 2 * 7
