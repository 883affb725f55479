"""Tasks are killed, frozen and signalled, and the job loses nothing."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import oracle
import psutil
import pytest
from harness import (
    TF1TRAIN,
    assert_same_variables,
    eventually,
    in_both_sessions,
    in_every_mode,
    mode_flags,
    run,
    run_json,
    variables_in,
)

from tf1train.runtime import tf

STEPS = 200


def long_job(cluster, toy_flags, session, mode, *flags, **shape):
    pace = 0.1 if mode == "sync" else 0.25
    return cluster(
        [*toy_flags, *mode_flags(session, mode), f"--train_steps={STEPS}", f"--pace={pace}", *flags], **shape
    )


def assert_trained_exactly(folder, mode):
    final = variables_in(folder / "job")
    if mode == "sync":
        assert_same_variables(final, oracle.train_by_hand(folder, STEPS, workers=2), 1e-5)
    assert STEPS <= final["global_step"] <= STEPS + (mode == "async")


def first_step(task):
    task.says(", loss ")
    return int(re.search(r"step (\d+) of \d+, loss", task.log)[1])


@in_every_mode(quick=("monitored", "sync"))
def test_the_job_finishes_after_kill_9_of_each_kind_of_task(cluster, toy_flags, tmp_path, session, mode):
    job = long_job(cluster, toy_flags, session, mode, "--save_checkpoint_steps=20", ps=2).start_all()
    first_step(job["worker1"])
    job["worker1"].kill()
    first_step(job.start("worker1"))

    job["worker0"].says("saved ")
    step = job.trains_past(25)
    job["worker0"].kill()
    assert run_json("status", "job", "--json")["state"] == "dead"
    job.start("worker0")
    assert first_step(job["worker0"]) > step
    assert "still hold the variables" in job["worker0"].log

    job["ps1"].kill()
    job["worker0"].says(f"waiting for ps 1 at {job.address('ps1')}, which is dead")
    job.start("ps1")
    job["worker0"].says("resuming from")
    job.finishes()
    assert_trained_exactly(tmp_path, mode)


@in_every_mode(quick=("supervisor", "async"))
def test_sigterm_of_the_ps_or_of_everything_loses_no_step(cluster, toy_flags, tmp_path, session, mode):
    job = long_job(cluster, toy_flags, session, mode).start_all()
    first_step(job["worker1"])
    step = job.trains_past(3)
    job["ps0"].send(signal.SIGTERM)
    job["ps0"].exits(143)
    saved = variables_in("job")["global_step"]
    assert saved == job.status()["step"] >= step
    job.start("ps0")

    step = job.trains_past(saved + 3)
    for task in job.tasks.values():
        task.send(signal.SIGTERM)
    for task in job.tasks.values():
        task.exits(143)
    assert variables_in("job")["global_step"] == job.status()["step"] >= step
    job.hurry()
    job.start_all().finishes()
    assert_trained_exactly(tmp_path, mode)


@in_every_mode(quick=("supervisor", "sync"))
def test_frozen_tasks_are_named_and_the_job_goes_on_when_they_thaw(cluster, toy_flags, tmp_path, session, mode):
    job = long_job(cluster, toy_flags, session, mode).start_all()
    first_step(job["worker1"])
    witnesses = {"ps0": "worker0", "worker0": "ps0", **({"worker1": "worker0"} if mode == "sync" else {})}
    for frozen, witness in witnesses.items():
        job[frozen].send(signal.SIGSTOP)
        complaint = (
            f"{frozen[:-1]} {frozen[-1]} at {job.address(frozen)}, which accepts connections but does not answer"
        )
        job[witness].says(complaint)
        if frozen == "ps0":
            eventually(lambda: job.status()["state"] == "stalled", "a stalled status")
            assert complaint in run("status", "job").stdout
        job[frozen].send(signal.SIGCONT)
        job.trains_past(job.status()["step"] + 1)
    job.finishes()
    assert_trained_exactly(tmp_path, mode)


@in_both_sessions(quick="monitored")
def test_one_process_resumes_bit_for_bit_after_ctrl_c_sigterm_and_kill_9(cluster, toy_flags, session):
    flags = [*toy_flags, f"--session={session}", "--train_steps=300", "--save_checkpoint_steps=7"]
    run(*flags, "--job_dir=undisturbed")
    job = cluster([*flags, "--pace=0.05"], workers=1, ps=0)
    step = 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        job.start("worker0")
        step = job.trains_past(step + 1)
        job["worker0"].send(number)
        job["worker0"].exits(-number if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert variables_in("job")["global_step"] == job.status()["step"] >= step
    job.start("worker0")
    job.finishes()
    assert_same_variables(variables_in("job"), variables_in("undisturbed"), tolerance=0)


@pytest.mark.slow
def test_a_half_applied_step_is_undone(cluster, toy_flags, tmp_path):
    job = long_job(cluster, toy_flags, "monitored", "sync", "--save_checkpoint_steps=5").start_all()
    job.trains_past(7)
    job["worker0"].kill()
    # The instant in which a chief's death does this is too short to hit, so leave what it would have left.
    with tf.Graph().as_default(), tf.device("/job:ps/task:0"):
        damage = [tf.Variable(True, name="tf1train/applying"), tf.Variable(tf.ones([20, 3]), name="words")]
        with tf.Session(f"grpc://{job.address('ps0')}", config=tf.ConfigProto(device_filters=["/job:ps"])) as session:
            session.run(tf.variables_initializer(damage))
    job.start("worker0").says("a step was left half applied")
    job.finishes()
    assert_trained_exactly(tmp_path, "sync")


def test_a_chief_with_other_settings_does_not_take_over_live_variables(cluster, toy_flags):
    job = long_job(cluster, toy_flags, "monitored", "async", workers=1).start_all()
    job.trains_past(0)
    job["worker0"].kill()
    job.start("worker0", "--job_dir=another").exits(5)
    assert "the ps tasks hold the variables of another model" in job["worker0"].log


@pytest.mark.slow
def test_a_different_worker_count_goes_on_where_the_data_left_off(toy_flags):
    flags = [*toy_flags, "--nobatch_norm"]
    run(*flags, "--train_steps=40", "--batch_size=16", "--job_dir=alone")
    run("local", "--", *flags, "--train_steps=15", "--sync_replicas")
    run(*flags, "--train_steps=40", "--batch_size=16")
    assert_same_variables(variables_in("job"), variables_in("alone"), 1e-5)


@in_every_mode(quick=("monitored", "async"))
def test_tasks_start_in_any_order_share_no_disk_and_ignore_proxies(cluster, toy_flags, tmp_path, session, mode):
    job = cluster([*toy_flags, *mode_flags(session, mode), "--train_steps=100", "--pace=0.1", "--job_dir=job"])
    # Nothing listens at the proxy's address, which is one of this machine's.
    proxy = "http://" + cluster([]).address("ps0")
    env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    for name in ("ps0", "worker1"):
        (tmp_path / name).mkdir()
    job.start("worker1", env=env, cwd=tmp_path / "worker1")
    job["worker1"].says(f"waiting for worker 0 at {job.address('worker0')}, which has not started")
    job.start("worker0", env=env)
    job["worker0"].says(f"waiting for ps 0 at {job.address('ps0')}, which has not started")
    assert eventually(lambda: job.status()["state"] == "waiting" and job.status(), "a status")["step"] == 0
    job.start("ps0", "--train_data=elsewhere", env=env, cwd=tmp_path / "ps0", prefix=hiding(tmp_path / "job"))
    first_step(job["worker1"])
    (tmp_path / "worker1" / "hurry").touch()
    job.finishes()
    assert variables_in("job")["global_step"] >= 100
    assert (os.listdir("ps0"), os.listdir("worker1")) == ([], ["hurry"])

    late = job.start("worker1")
    late.exits(0)
    assert "the chief has finished" in late.log


def can_mount():
    return subprocess.run("unshare -rm mount -t tmpfs none .", shell=True, capture_output=True).returncode == 0


def hiding(folder):
    """A command prefix under which `folder` is empty and read-only, where this machine allows that."""
    return ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', str(folder)] * can_mount()


@in_both_sessions(quick="supervisor")
def test_a_torn_checkpoint_falls_back_to_the_one_before(toy_flags, session):
    flags = [*toy_flags, "--save_checkpoint_steps=10", f"--session={session}"]
    run(*flags, "--train_steps=40")
    whole = variables_in("job")
    os.truncate("job/model.ckpt-40.data-00000-of-00001", 100)
    os.truncate("job/model.ckpt-30.index", 50)
    log = run(*flags, "--train_steps=40").stderr
    assert re.search(r"warning: the checkpoint \S+ckpt-40 is damaged.*using model.ckpt-20 instead", log)
    assert_same_variables(variables_in("job"), whole, tolerance=0)


def test_training_never_starts_afresh_beside_damaged_checkpoints(toy_flags):
    run(*toy_flags, "--train_steps=10")
    Path("job/checkpoint").write_text('model_checkpoint_path: "model.ck')
    assert "resuming from" in run(*toy_flags, "--train_steps=11").stderr
    for data in Path("job").glob("*.data-*"):
        data.unlink()
    assert "no checkpoint in" in run(*toy_flags, "--train_steps=20", code=4).stderr


def test_a_full_disk_leaves_the_last_good_checkpoint_whole(toy_flags, tmp_path):
    if not can_mount():
        pytest.skip("this machine does not let users mount a small file system")
    os.mkdir("job")
    script = 'mount -t tmpfs -o size=3m none job && "$@"; code=$?; cp -r job kept; exit $code'
    flags = [*toy_flags, "--train_steps=50", "--save_checkpoint_steps=10", "--ballast=250000"]
    log = run(*flags, command=["unshare", "-rm", "sh", "-c", script, "sh", *TF1TRAIN], code=4).stderr
    assert "No space left on device" in log
    assert f"The last good checkpoint is {tmp_path}/job/model.ckpt-20" in log
    assert variables_in("kept")["global_step"] == 20
    shutil.rmtree("job")
    os.rename("kept", "job")
    assert "resuming from" in run(*flags).stderr


def test_a_different_model_is_refused_with_what_differs(toy_flags):
    run(*toy_flags, "--train_steps=5")
    before = {path: path.read_bytes() for path in Path("job").glob("[cmf]*")}
    log = run(*toy_flags, "--train_steps=10", "--hidden=9", code=4).stderr
    assert "dense/kernel: float32[7, 9] in this model, float32[7, 6] in the checkpoint" in log
    assert before == {path: path.read_bytes() for path in Path("job").glob("[cmf]*")}


def test_a_second_chief_is_kept_out_of_the_job_directory(cluster, toy_flags):
    job = cluster([*toy_flags, "--train_steps=300", "--pace=0.1"], workers=1, ps=0).start_all()
    job.trains_past(0)
    log = run(*toy_flags, "--train_steps=300", code=4).stderr
    assert f"another chief (process {job['worker0'].process.pid} " in log
    job.finishes()
    assert run("status", "job").stdout.startswith("finished: step 300 of 300")


def test_a_loopback_cluster_listens_on_loopback_only(cluster, toy_flags):
    job = cluster([*toy_flags, "--train_steps=300", "--pace=0.1", "--sync_replicas"])
    job.jobs["ps"] = [job.address("ps0").replace("127.0.0.1", "localhost")]
    job.start_all().trains_past(0)
    for task in job.tasks.values():
        listening = [each for each in psutil.Process(task.process.pid).connections() if each.status == "LISTEN"]
        assert [each.laddr.ip.replace("::ffff:", "") for each in listening] == ["127.0.0.1"]
