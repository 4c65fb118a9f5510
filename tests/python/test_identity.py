"""A run keeps its job, code, data and starting weights, unless the user allows a change."""

import contextlib
import os
import re
import shutil
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import processes
from forked import Job
from plain_loop import assert_same_state, assert_steps_equal_plain_loop, make_task, train_plainly
from processes import TASKS

ONE = "--cpus 1 --threads 1"
SETTINGS = {"batch_size": 8, "epochs": 2}
IMPORTS = """
from operations import Line
class Case(Line):
    def evaluate(self, predictions):
        from scores import late
        return {"score": late.VALUE}
    def step(self, model, batch):
        import gradsum
        return gradsum.Output({"loss": super().step(model, batch)}, predictions=batch[1])
"""


def own_copy(folder, kind=Job, **settings):
    """A job whose task imports one module at once, and another only in `evaluate`."""
    (folder / "scores").mkdir(parents=True)
    (folder / "scores/late.py").write_text("VALUE = 1\n")
    (folder / "case.py").write_text(IMPORTS)
    shutil.copy(TASKS / "operations.py", folder)
    return kind(folder, "./case.py:Case", **SETTINGS | settings)


def edit(file):
    file.write_text(file.read_text() + "EDITED = True\n")


@pytest.mark.parametrize(
    "file",
    ["case.py", "scores/late.py", pytest.param("operations.py", marks=pytest.mark.long)],
)
def test_a_resume_with_edited_code_is_refused_unless_it_is_allowed(tmp_path, file):
    job = own_copy(tmp_path)
    job.train(ONE)
    edit(tmp_path / file)
    assert "--allow-change task" in job.train(f"{ONE} epochs=3", exit_code=2).log
    assert len(job.records("train")) == 8
    job.train(f"{ONE} epochs=3 --allow-change task")
    job.train(f"{ONE} epochs=4")
    assert len(job.records("train")) == 16


def test_a_module_that_is_imported_late_runs_as_it_was_at_the_start(tmp_path):
    job = own_copy(tmp_path, verify=False)
    (tmp_path / "case.py").write_text(IMPORTS.replace("Line", "Gated"))
    (tmp_path / "gate").touch()
    with job.start("gradsum", "train", job.file, "--out", "run", *ONE.split()) as train:
        train.wait_for((tmp_path / "waiting").exists, "it trains")
        (tmp_path / "scores/late.py").write_text("VALUE = 200\n")
        (tmp_path / "gate").unlink()
        train.finish()
    assert [record["metric/score"] for record in job.records("eval")] == [1, 1]


def test_another_evaluation_set_is_evaluated_although_the_run_has_finished(tmp_path):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    job.train(ONE)
    before = job.records("eval")[-1]["loss"]
    with mock.patch.dict(os.environ, ODD_DATA="eval"):
        job.train(f"{ONE} --allow-change eval")
        job.train(ONE)
    assert job.records("eval")[-1]["loss"] > before


def test_code_that_was_saved_on_windows_and_moved_is_the_same(tmp_path):
    own_copy(tmp_path / "here").train(ONE)
    (tmp_path / "here").rename(tmp_path / "there")
    for file in (tmp_path / "there").rglob("*.py"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    job = Job(tmp_path / "there", "./case.py:Case", **SETTINGS)
    assert "resuming from" in job.train(f"{ONE} epochs=3").log


@pytest.mark.parametrize(("split", "key"), [("train", "data"), ("eval", "eval")])
def test_a_resume_on_other_data_is_refused_unless_it_is_allowed(tmp_path, split, key):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS, checkpoint={"best": {"min": "loss"}})
    job.train(ONE)
    with mock.patch.dict(os.environ, ODD_DATA=split):
        assert f"--allow-change {key}" in job.train(f"{ONE} epochs=3", exit_code=2).log
        job.train(f"{ONE} epochs=3 --allow-change {key}")
    # The third evaluation is the worst. It is the best only of another evaluation set.
    losses = [record["loss"] for record in job.records("eval")]
    assert losses[2] > min(losses[:2])
    is_new = (job.out / "checkpoints/best").resolve().name == "step-00000012"
    assert is_new == (split == "eval")


def test_unseeded_draws_rounding_and_the_datas_place_are_no_change(tmp_path):
    job = Job(tmp_path, "operations.py:Unseeded", **SETTINGS)
    job.train(ONE)
    with mock.patch.dict(os.environ, ROUNDING="2e-7", DATA_ROOT="/mnt/copy"):
        job.train(f"{ONE} epochs=3")
    with mock.patch.dict(os.environ, ROUNDING="0.05"):
        assert "in sample[1]" in job.train(f"{ONE} epochs=4", exit_code=2).log


def start_worker(stack, job, address, *flags, **environment):
    with mock.patch.dict(os.environ, environment):
        return stack.enter_context(job.start("worker", "--server", address, *ONE.split(), *flags))


@pytest.mark.parametrize("resumes", [False, True])
def test_the_odd_worker_is_refused_although_it_comes_first(tmp_path, resumes):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    if resumes:
        job.train(f"{ONE} epochs=1")
    workers = 1 if resumes else 2
    with job.serve("--min-workers", workers) as (server, address), contextlib.ExitStack() as stack:
        odd = start_worker(stack, job, address, ODD_DATA="train")
        server.wait_for(lambda: "joined" in server.log, "it has joined")
        if resumes:
            odd.finish(2)
        for _ in range(workers):
            start_worker(stack, job, address)
        assert "training set has other contents" in odd.finish(2).log
        server.finish()
    assert_steps_equal_plain_loop(job)


def test_a_worker_with_a_stale_copy_of_a_module_is_refused_although_it_is_alone(tmp_path):
    job = own_copy(tmp_path / "head")
    shutil.copytree(job.folder, tmp_path / "node")
    edit(tmp_path / "node/operations.py")
    with job.serve() as (server, address), contextlib.ExitStack() as stack:
        stale = start_worker(stack, job, address, "--root", tmp_path / "node")
        assert "its copy of operations.py differs" in stale.finish(2).log
        start_worker(stack, job, address)
        server.finish()


@pytest.mark.long
def test_a_rollback_without_a_checkpoint_does_not_take_up_an_edit(tmp_path):
    job = own_copy(tmp_path, processes.Job, epochs=100_000, checkpoint=False)
    flags = ["--shards", 2, "--peer-timeout", 4]
    with job.serve(*flags) as (server, address), contextlib.ExitStack() as stack:
        shard = stack.enter_context(job.start("server", "--join", address))
        worker = start_worker(stack, job, address)
        server.wait_for(lambda: "step" in server.output, "it trains")
        edit(tmp_path / "operations.py")
        shard.popen.kill()
        stack.enter_context(job.start("server", "--join", address))
        assert '"operations" differs' in worker.finish(2).log
        server.finish(2)


@pytest.mark.long
def test_a_waiting_worker_does_not_join_another_job_that_starts_over_in_its_folder(tmp_path):
    job = processes.Job(tmp_path, "operations.py:Line", batch_size=8, epochs=100_000)
    with job.serve() as (server, address), contextlib.ExitStack() as stack:
        worker = start_worker(stack, job, address)
        server.wait_for(lambda: "step" in server.output, "it trains")
        server.popen.kill()
        server.finish(-signal.SIGKILL)
        stack.enter_context(
            job.start("server", job.file, "--out", "run", "--listen", address, "seed=1")
        )
        worker.wait_for(lambda: "has another run" in worker.log, "it has noticed")


@pytest.mark.long
def test_waiting_members_keep_to_their_own_run(tmp_path):
    first = processes.Job(tmp_path / "first", "operations.py:Gated", **SETTINGS)
    other = Job(tmp_path / "other", "operations.py:Line", **SETTINGS)
    (first.folder / "gate").touch()
    with first.serve("--shards", 2) as (server, address), contextlib.ExitStack() as stack:
        members = [stack.enter_context(first.start("server", "--join", address))]
        members.append(start_worker(stack, first, address))
        server.wait_for((first.folder / "waiting").exists, "it trains")
        server.popen.terminate()
        server.finish(3)
        (first.folder / "gate").unlink()
        with other.start("server", other.file, "--out", "run", "--listen", address) as stranger:
            for member in members:
                member.wait_for(lambda m=member: "has another run" in m.log, "it has noticed")
            assert "joined" not in stranger.log
        again = ["server", first.file, "--out", "run", "--listen", address, "--shards", 2]
        stack.enter_context(first.start(*again)).finish()
    assert_steps_equal_plain_loop(first)


def test_another_rate_and_batch_size_go_on_with_the_next_sample_and_the_same_momentum(tmp_path):
    job = Job(tmp_path, "operations.py:Line", batch_size=8, steps=3)
    job.train(ONE)
    changes = f"{ONE} epochs=2 batch_size=5 optimizer.lr=0.01"
    log = job.train(f"{changes} --allow-change optimizer.lr", exit_code=2).log
    assert "go on with --allow-change batch_size," in log
    job.train(f"{changes} --allow-change optimizer.lr --allow-change batch_size")
    job.train(f"{changes} epochs=3")

    task = make_task(job.settings)
    torch.manual_seed(0)
    model, samples = task.model(), task.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    epoch = [(start, min(start + 5, 32)) for start in range(0, 32, 5)]
    batches = [(0, 8), (8, 16), (16, 24), (24, 29), (29, 32), *epoch, *epoch]
    for step, (begin, end) in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.05 if step < 3 else 0.01
        optimizer.zero_grad()
        task.plain_loss(model, samples[begin:end]).backward()
        optimizer.step()
    assert_same_state(load_file(job.out / "model.safetensors"), model.state_dict())
    assert [record["epoch"] for record in job.records("train")] == [1] * 5 + [2] * 7 + [3] * 7
    assert [record["step"] for record in job.records("eval")] == [3, 5, 12, 19]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("optimizer=adam --allow-change optimizer", "has kept no exp_avg"),
        ("--allow-change optimiser.lr", 'did you mean "optimizer"'),
        ("--allow-change optimizer.lr=0.1", "a key alone"),
    ],
)
def test_a_change_that_cannot_be_allowed_is_named(tmp_path, flags, error):
    job = Job(tmp_path, "operations.py:Line", **SETTINGS)
    job.train(ONE)
    assert error in job.train(f"{ONE} {flags}", exit_code=2).log


def starting_weights(file, value=0.25, body="body"):
    shapes = {f"{body}.weight": (4, 4), f"{body}.bias": (4,), "head.weight": (1, 4), "head.bias": 1}
    state = {name: torch.full(torch.empty(shape).shape, value) for name, shape in shapes.items()}
    save_file(state, file)
    return state


def test_other_starting_weights_are_refused_but_the_file_may_move_or_go(tmp_path):
    starting_weights(tmp_path / "start.safetensors")
    job = Job(tmp_path, "operations.py:Line", **SETTINGS, init="start.safetensors")
    job.train(ONE)
    (tmp_path / "start.safetensors").rename(tmp_path / "moved.safetensors")
    job.train(f"{ONE} epochs=3 init=moved.safetensors")
    job.train(f"{ONE} epochs=4")
    starting_weights(tmp_path / "start.safetensors", 0.5)
    for flags in ("epochs=5", "epochs=5 init=null"):
        assert "--allow-change init" in job.train(f"{ONE} {flags}", exit_code=2).log


def test_init_is_strict_and_its_error_has_the_line_to_paste(tmp_path):
    state = starting_weights(tmp_path / "start.safetensors", body="encoder")
    job = Job(tmp_path, "operations.py:Line", **SETTINGS, init="start.safetensors")
    line = re.search(r"init: (\{.*\})", job.train(ONE, exit_code=2).log)[1]
    assert line == '{path: "start.safetensors", skip: ["body.*"]}'
    flags = ["--out", "run", *ONE.split()]
    typo = job.gradsum(
        "train", job.file, *flags, f"init={line.replace('body', 'bdy')}", exit_code=2
    )
    assert '"bdy.*" in init.skip matches no name' in typo.log
    job.gradsum("train", job.file, *flags, f"init={line}")
    assert_steps_equal_plain_loop(job, train_plainly(job.settings, state, evaluates=False))


def test_init_takes_a_key_and_a_prefix_and_skips_a_head_of_another_shape(tmp_path):
    state = {"body.weight": torch.eye(4), "body.bias": torch.ones(4)}
    saved = state | {"head.weight": torch.ones(9, 4), "head.bias": torch.ones(9)}
    ema = {f"model.{name}": tensor for name, tensor in saved.items()}
    torch.save({"params": {"x": torch.ones(1)}, "ema": ema}, tmp_path / "start.pt")
    init = {"path": "start.pt", "key": "ema", "prefix": "model.", "skip": ["head.*"]}
    job = Job(tmp_path, "operations.py:Line", **SETTINGS, init=init)
    assert "warning" not in job.train(ONE).log
    assert_steps_equal_plain_loop(job, train_plainly(job.settings, state, evaluates=False))


def test_a_factor_on_the_rate_that_is_no_function_of_the_step_is_refused(tmp_path):
    job = Job(tmp_path, "operations.py:SteppedScheduler", **SETTINGS)
    assert "lr_factor gives two values" in job.train(ONE, exit_code=2).log
