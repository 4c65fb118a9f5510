"""Results are tried first, held until they can be written, and never mixed or replaced unasked."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import processes
from forked import Job
from plain_loop import assert_same_state, assert_steps_equal_plain_loop

ONE = "--cpus 1 --threads 1"
SETTINGS = {"batch_size": 8, "epochs": 3}


@contextlib.contextmanager
def held_at_the_gate(job):
    """Yield a `train` that has taken two steps, and goes on once `gate` is removed."""
    (job.folder / "gate").touch()
    with job.start("gradsum", "train", job.file, "--out", "run", *ONE.split()) as train:
        train.wait_for((job.folder / "waiting").exists, "it trains")
        yield train


@pytest.mark.parametrize("obstacle", ["checkpoints", "address", "model.safetensors/"])
def test_an_output_that_cannot_be_written_is_found_before_the_first_step(tmp_path, obstacle):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    (job.out / obstacle if obstacle.endswith("/") else job.out).mkdir(parents=True)
    if obstacle == "checkpoints":
        (job.out / obstacle).symlink_to("/proc")
    elif obstacle == "address":
        (job.out / obstacle).write_text("12 High Street")
    assert obstacle.rstrip("/") in job.train(ONE, exit_code=2).log
    assert not (job.out / "metrics.jsonl").exists()


@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_only_copy_of_the_final_weights_is_held_until_it_can_be_written(tmp_path, is_stopped):
    job = Job(tmp_path, "operations.py:Gated", args={"frozen_mib": 1}, **SETTINGS)
    with held_at_the_gate(job) as train:
        limits = resource.prlimit(train.popen.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(train.popen.pid, resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
        (tmp_path / "gate").unlink()
        train.wait_for(lambda: "holds them" in train.log, "it has found that it can't write")
        if is_stopped:
            train.popen.terminate()
            assert "were not written" in train.finish(3).log
            return
        resource.prlimit(train.popen.pid, resource.RLIMIT_FSIZE, limits)
        train.finish()
    assert_steps_equal_plain_loop(job)


def test_a_log_that_was_never_written_is_an_error_and_its_gap_is_reported(tmp_path):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    job.out.mkdir()
    (job.out / "metrics.jsonl").symlink_to("/dev/full")
    assert "metrics.jsonl lacks records" in job.train(ONE, exit_code=1).log
    (job.out / "metrics.jsonl").unlink()
    assert "has a gap: it lacks step 1," in job.train(f"{ONE} epochs=4").log


@pytest.mark.parametrize("how", ["renamed", "deleted"])
def test_a_run_stays_whole_when_another_job_takes_its_folders_name(tmp_path, how):
    job = Job(tmp_path, "operations.py:Gated", **SETTINGS, checkpoint={"every_steps": 4})
    with held_at_the_gate(job) as train:
        processes.wait_until(lambda: len(job.records("train")) == 2, "its log is written")
        job.out.rename(tmp_path / "run.2") if how == "renamed" else shutil.rmtree(job.out)
        other = Job(tmp_path, "operations.py:Line", batch_size=8, epochs=1, seed=1)
        other.train(ONE)
        (tmp_path / "gate").unlink()
        assert "run.2" in train.finish().log
    job.out = tmp_path / "run.2"
    assert (job.checkpoints(), other.checkpoints()) == ([4, 8, 12], [4])
    for run in (job, other):
        assert_steps_equal_plain_loop(run)


def test_a_folder_that_cannot_be_locked_is_refused_unless_the_user_says_otherwise(tmp_path):
    stub = "#include <errno.h>\nint flock(int file, int how) { errno = ENOLCK; return -1; }"
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "stub.so"]
    subprocess.run(compile_it, input=stub, text=True, check=True, timeout=60)
    job = processes.Job(tmp_path, "operations.py:Line", **SETTINGS)
    with mock.patch.dict(os.environ, LD_PRELOAD=str(tmp_path / "stub.so")):
        with job.start("server", job.file, "--out", "run", "--listen", "127.0.0.1:0") as server:
            assert "--no-lock" in server.finish(2).log
        with job.serve("--no-lock") as (server, _):
            assert server.popen.poll() is None


@pytest.fixture
def finished(tmp_path):
    job = Job(tmp_path, "operations.py:Gated", **SETTINGS)
    job.train(ONE)
    return job


def test_export_replaces_a_file_only_by_force(finished):
    file = finished.folder / "pretrained.pt"
    file.write_text("mine")
    assert "--force" in finished.gradsum("export", "run", file, exit_code=2).log
    assert file.read_text() == "mine"
    finished.gradsum("export", "run", file, "--force")
    assert_same_state(torch.load(file), load_file(finished.out / "model.safetensors"))


def test_export_refuses_a_model_that_the_run_has_trained_beyond(finished):
    finished.train(f"{ONE} epochs=4")
    shutil.copy(finished.out / "model.safetensors", finished.folder / "fourth")
    finished.train(f"{ONE} epochs=5")
    # As if it had died between its last checkpoint and its model.
    shutil.copy(finished.folder / "fourth", finished.out / "model.safetensors")
    assert "to step 20" in finished.gradsum("export", "run", "a.pt", exit_code=2).log
    finished.gradsum("export", "run/model.safetensors", "a.pt")


@pytest.mark.parametrize(
    ("folder", "in_a_name"),
    [("run", False), ("run", True), ("run/checkpoints/step-00000012", False)],
)
def test_a_flipped_bit_is_refused_by_export_eval_and_init(finished, folder, in_a_name):
    file = finished.folder / folder / "model.safetensors"
    data = bytearray(file.read_bytes())
    data[data.index(b"bias") if in_a_name else -1] ^= 1
    file.write_bytes(data)
    for command in (
        ["export", folder, "a.pt"],
        ["eval", finished.file, "--weights", file],
        ["train", finished.file, "--out", "new", f"init={file}"],
    ):
        assert "damaged" in finished.gradsum(*command, exit_code=2).log


def test_an_interrupted_export_leaves_nothing(finished):
    torch.save({"large": torch.zeros(100 << 18)}, finished.folder / "large.pt")
    with finished.start("gradsum", "export", "large.pt", "out.pt") as export:
        deadline = time.monotonic() + processes.DEADLINE_SECONDS
        while not list(finished.folder.glob("out.pt*")):
            assert time.monotonic() < deadline
        export.popen.send_signal(signal.SIGINT)
        export.finish(0, 3)
    assert [file.name for file in finished.folder.glob("out.pt*")] in ([], ["out.pt"])


@pytest.mark.long
def test_frozen_weights_are_stored_once_and_every_reader_finds_them(tmp_path):
    settings = {"args": {"frozen_mib": 8}, "checkpoint": {"every_steps": 4}, **SETTINGS}
    job = Job(tmp_path, "operations.py:Line", **settings)
    job.train(f"{ONE} epochs=2")
    job.train_apart("--workers 2 --cpus 1")
    assert_steps_equal_plain_loop(job)
    assert job.checkpoints() == [4, 8, 12]
    stored = sum(file.stat().st_size for file in (job.out / "checkpoints").rglob("*.safetensors"))
    assert 8 << 20 < stored < (8 << 20) + 20_000

    last = job.out / "checkpoints/step-00000012"
    job.gradsum("export", last, "last.pt")
    assert_same_state(torch.load(tmp_path / "last.pt"), load_file(job.out / "model.safetensors"))
    shutil.copytree(last, tmp_path / "alone")
    (frozen,) = (job.out / "checkpoints").glob("frozen-*")
    assert frozen.name in job.gradsum("export", "alone", "alone.pt", exit_code=2).log
    shutil.copy(frozen, tmp_path / "alone")
    job.gradsum("export", "alone", "alone.pt")
