"""Records from labelled pictures, CIFAR-10 and MNIST, read back with TensorFlow."""

import collections
import gzip
import io
import os
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from harness import encode, features_in, photo, run, run_json, turned_jpeg
from PIL import Image

CLASSES = ["daisy", "röse", "tulip"]
ROWS = [(f"in/{CLASSES[number % 3]}/{number}.jpg", CLASSES[number % 3]) for number in range(30)]
CLEAN = "".join(f"{path},{label}\n" for path, label in ROWS)


@pytest.fixture
def pictures():
    for number, (path, _) in enumerate(ROWS):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        photo(20, 30, number).save(path)


def create(kind, *arguments, output="out", **options):
    return run_json("records", "create", kind, *arguments, f"--output={output}", "--json", **options)


def labelled(pattern):
    return [(each["image/encoded"], each["image/class/label"]) for each in features_in(pattern)]


def test_class_folders_give_a_seeded_split_in_balanced_shards(pictures):
    for clutter in ["in/.DS_Store", "in/daisy/.DS_Store", "in/daisy/Thumbs.db", "in/tulip/._2.jpg"]:
        Path(clutter).write_bytes(b"\0junk")
    Path("in/tulip/notes.txt").write_text("water them")
    upright = photo(40, 24)
    Path("in/daisy/PHONE.JPG").write_bytes(turned_jpeg(upright))
    made = create("images", "in", "--shards=3")
    assert len(made["left_out"]) == 1 and "notes.txt is not a JPEG" in made["left_out"][0]
    assert Path("out/dict.txt").read_text() == "daisy\nröse\ntulip\n"
    sizes = [len(features_in(f"out/train-0000{shard}-of-00003.tfrecord")) for shard in range(3)]
    assert max(sizes) - min(sizes) <= 1
    assert set(collections.Counter(each["image/class/label"][0] for each in features_in("out/eval-*"))) == {0, 1, 2}
    found = {each["image/filename"][0].decode(): each for each in features_in("out/*.tfrecord")}
    assert len(found) == 31
    for path, label in ROWS:
        record = found[path[len("in/") :]]
        assert (record["image/encoded"], record["image/class/label"]) == (
            [Path(path).read_bytes()],
            [CLASSES.index(label)],
        )
    phone = Image.open(io.BytesIO(found["daisy/PHONE.JPG"]["image/encoded"][0]))
    assert np.abs(np.asarray(phone, float) - np.asarray(upright)).mean() < 12

    create("images", "in", "--shards=3", output="same")
    create("images", "in", "--shards=3", "--seed=1", output="other")
    assert labelled("same/eval-*") == labelled("out/eval-*") != labelled("other/eval-*")


@pytest.mark.parametrize(
    "table, labels",
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "\ufeffdaisy\r\nröse\r\ntulip\r\n\r\n"),
        ("sep=;\n" + CLEAN.replace(",", ";").replace("/", "\\") + ";\n;\n", "daisy;\nröse;\ntulip;\n"),
        (
            "My flowers,\n\nLabel,Filename\n" + "".join(f'{b.upper()},"{a}"\n' for a, b in ROWS),
            "daisy \nro\u0308se\ntulip",
        ),
        (CLEAN.replace(",", "\t"), '"daisy"\r"röse"\r"tulip"\r'),
        ("".join(f"{b},{a}\n" for a, b in ROWS), "# Exported today\n0:daisy\n1:röse\n2:tulip\n"),
        ("```csv\n" + CLEAN.replace("\nin/tulip", "\n\ufeffin/tulip") + "```\n", "id,name\n1,daisy\n2,röse\n3,tulip"),
    ],
)
def test_tables_as_excel_saves_them_give_the_clean_records(pictures, table, labels):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(table.encode())
    Path("dict.txt").write_bytes(labels.encode())
    create("images", "clean.csv", output="clean")
    assert create("images", "saved.csv", "--labels=dict.txt")["left_out"] == []
    assert labelled("out/*.tfrecord") == labelled("clean/*.tfrecord") and len(labelled("out/*.tfrecord")) == 30


def test_labels_that_are_numbers_keep_their_order_however_they_are_written(pictures):
    rows = (f"{path},{[2, 9, 10][at % 3]}{'.0' * (at % 2)}" for at, (path, _) in enumerate(ROWS))
    Path("numbers.csv").write_text("\n".join(rows).replace(",9", ",\uff19", 1), "utf-8")
    create("images", "numbers.csv")
    assert Path("out/dict.txt").read_text() == "2\n9\n10\n"


def test_unusable_rows_are_named_and_a_failure_leaves_no_shard(pictures):
    Path("dict.txt").write_text("\n".join(CLASSES))
    Path("in/cut.jpg").write_bytes(encode(photo(50, 50))[:700])
    Path("some.csv").write_text(CLEAN + "in/gone.jpg,daisy\nin/cut.jpg,daisy\nin/daisy/0.jpg,dasy\n")
    left_out = "\n".join(create("images", "some.csv", "--labels=dict.txt")["left_out"])
    for said in ["line 31: there is no in/gone.jpg", "line 32: in/cut.jpg cannot be read", "Did you mean daisy?"]:
        assert said in left_out
    before = labelled("out/*.tfrecord")
    Path("typo.csv").write_text(CLEAN.replace("in/", "im/"))
    Path("eval.csv").write_text("in/cut.jpg,daisy")
    Path("train.csv").write_text(CLEAN)
    for inputs in (["typo.csv"], ["train.csv", "eval.csv"]):
        said = run("records", "create", "images", *inputs, "--output=out", "--overwrite", code=3).stderr
        assert "nothing was written" in said
        assert labelled("out/*.tfrecord") == before and len(os.listdir("out")) == 3


class Exploit:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_cifar10_is_read_without_running_a_pickle():
    random, names = np.random.RandomState(0), [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    stored = {name: {"data": random.randint(0, 256, (4, 3072), np.uint8), "labels": [3, 1, 4, 9]} for name in names}
    Path("cifar-10-batches-py").mkdir()
    for name, batch in stored.items():
        Path("cifar-10-batches-py", name).write_bytes(pickle.dumps(batch, protocol=2))
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add("cifar-10-batches-py")
    sets = create("cifar10", "cifar.tar.gz")["sets"]
    assert {name: each["records"] for name, each in sets.items()} == {"train": 16, "validation": 4, "eval": 4}
    expected = [{"image": [row.tobytes()], "label": [n]} for row, n in zip(stored["test_batch"]["data"], [3, 1, 4, 9])]
    assert features_in("out/eval.tfrecords") == expected

    Path("cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": Exploit()}))
    assert "it would run posix.mkdir" in run("records", "create", "cifar10", ".", "--output=bad", code=3).stderr
    assert not Path("ran").exists()


def test_mnist_idx_files_train_the_mnist_recipe():
    images = np.random.RandomState(0).randint(0, 256, (6, 28, 28), np.uint8)
    Path("idx").mkdir()
    for name in ("train", "t10k"):
        content = struct.pack(">4I", 0x803, 6, 28, 28) + images.tobytes()
        Path(f"idx/{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
        Path(f"idx/{name}-labels.idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes(range(6)))
    create("mnist", "idx")
    found = [(each["image_raw"][0], each["label"][0]) for each in features_in("out/test.tfrecords")]
    assert found == [(image.tobytes(), label) for label, image in enumerate(images)]
    assert run_json("--model=mnist", "--data_dir=out", "--train_steps=30", "--job_dir=job")["accuracy"] == 1
    Path("idx/t10k-labels.idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes(4))
    assert "its header says 6 bytes" in run("records", "create", "mnist", "idx", "--output=bad", code=3).stderr
