"""The Object Detection API's less common options, on a cluster and in a bucket."""

import json
from pathlib import Path

import numpy as np
import pytest
from detection_data import config, record, save, scene, ssd, write_data
from harness import encode, run, run_json, variables_in


@pytest.mark.slow
@pytest.mark.timeout(500)
def test_an_async_cluster_trains_quantized_with_keypoints_in_a_bucket(gcs):
    def with_keypoints(seed):
        points = np.full(2 * len(scene(seed)[1]), 0.5)
        return record(seed, **{"image/object/keypoint/x": points, "image/object/keypoint/y": points})

    write_data(train=map(with_keypoints, range(8)), evaluation=map(with_keypoints, range(4)))
    model = ssd().replace("faster_rcnn_box_coder {}", "keypoint_box_coder { num_keypoints: 2 }")
    text = config(model.replace("kernel_size: 3", "kernel_size: 3 box_code_size: 8"), reader="num_keypoints: 2")
    text += "graph_rewriter { quantization { delay: 1 } }"
    gcs.put_files("data", "data")
    gcs.put("pipeline.config", text.replace('"data/', '"gs://b/data/').encode())
    gcs.put("new.jpg", encode(scene(5)[0]))
    flags = ["--pipeline_config_path=gs://b/pipeline.config", "--train_dir=gs://b/job"]
    assert "evaluation at step" in run("local", "--workers=2", "--ps=2", "--", *flags).stderr
    assert any("weights_quant/min" in name for name in variables_in(gcs.copy_to("job", "copy")))

    served = ["--output_directory=gs://b/served", "--input_type=encoded_image_string_tensor"]
    run(
        "export", "--pipeline_config_path=gs://b/job/pipeline.config", "--trained_checkpoint_prefix=gs://b/job", *served
    )
    found = run_json(
        "predict", "--export_dir=gs://b/served", "gs://b/new.jpg", "--min_score=0", "--output_dir=gs://b/seen"
    )
    assert len(found["detections"][0]["keypoints"]) == 2 and found["detections"][0]["label"] in ("rose", "tulip")
    assert found["drawn"] == "gs://b/seen/new.jpg" and gcs.names("seen") == ["new.jpg", "predictions.json"]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["merge_multiple_label_boxes", "use_multiclass_scores"])
def test_one_box_teaches_two_classes(option):
    box = [0.1, 0.1, 0.9, 0.9]
    if option == "use_multiclass_scores":
        both = record(0, boxes=box, labels=[1], **{"image/object/class/multiclass_scores": [1.0, 1.0]})
    else:
        both = record(0, boxes=[box, box], labels=[1, 2])
    write_data(train=[both])
    Path("job").mkdir()
    Path("job/export").touch()  # Saves the export's time.
    run(save(config(train=f"{option}: true", steps=1, evaluation=None)), "--train_dir=job")
    biases = np.concatenate([variables_in("job")[f"BoxPredictor_{n}/ClassPredictor/biases"] for n in (0, 1)])
    background, rose, tulip = biases.reshape(-1, 3).sum(axis=0)
    assert background > 0 > rose and rose == pytest.approx(tulip, rel=0.3)


@pytest.mark.slow
def test_eval_follows_a_job_and_ends_with_it(cluster):
    write_data()
    flag = save(config(evaluation="eval_interval_secs: 1", steps=3))
    Path("job").mkdir()
    Path("job/export").touch()
    cluster([flag, "--train_dir=job"], workers=1, ps=0).start("worker0")
    results = run("eval", flag, "--checkpoint_dir=job", "--eval_dir=seen").stdout.splitlines()
    assert json.loads(results[-1])["global_step"] == 3 and list(Path("seen").glob("events*"))
