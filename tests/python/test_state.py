"""Whole runs of models that keep state in unusual places, and the limits on its size."""

import resource
import signal

import pytest
import torch

import processes
from forked import Job
from marks import long
from plain_loop import assert_equals_plain_loop

THREE = "--workers 3 --cpus 1"
SETTINGS = {"batch_size": 6, "epochs": 3}
EVERY_STEP = {"checkpoint": {"every_steps": 1, "keep": 9}}


def stateful(folder, layers, job_class=Job, **settings):
    args = {"layers": layers.split()}
    return job_class(folder, "state_layers.py:Stateful", args=args, **(SETTINGS | settings))


@pytest.mark.parametrize(
    "layers",
    [
        "counter buffer_counter cache spectral_norm",
        "teacher pruned freezing",
        long("extra_state"),
        "folding",
        "instance_norm inference_mode regions",
    ],
)
def test_state_that_devices_agree_on_commits_and_resumes(tmp_path, layers):
    job = stateful(tmp_path / "first", layers, **EVERY_STEP)
    assert "warning" not in job.train_apart(THREE).log
    assert_equals_plain_loop(job)
    resumed = job.copy_as_of(4, tmp_path / "resumed")
    resumed.train("--cpus 1")
    assert_equals_plain_loop(resumed)


@pytest.mark.parametrize("task", ["Untracked", "WarmingUp"])
def test_evaluation_is_the_one_devices(tmp_path, task):
    job = Job(tmp_path, f"state_layers.py:{task}", **SETTINGS)
    job.train_apart(THREE)
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_tensor_that_the_step_resizes_is_its_own(tmp_path):
    job = Job(tmp_path, "state_layers.py:Resizing", **SETTINGS)
    job.train_apart(THREE)
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_the_check_does_not_advance_a_global_counter(tmp_path):
    job = Job(tmp_path, "state_layers.py:GlobalCounter", batch_size=6, epochs=19)
    job.train_apart(THREE)
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_state_commits_once_for_all_groups(tmp_path):
    job = stateful(tmp_path, "counter cache teacher pruned", group_size=2)
    job.train_apart("--workers 2 --cpus 1")
    del job.settings["group_size"]
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_extra_state_from_init_reaches_the_model(tmp_path):
    initial = {"2._extra_state": torch.tensor(2)}
    torch.save(initial, tmp_path / "init.pt")
    job = stateful(tmp_path, "extra_state", init={"path": "init.pt", "skip": ["0.*", "3.*"]})
    job.train("--cpus 1")
    assert_equals_plain_loop(job, initial)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--cpus 1", {"optimizer": {"name": "adamw", "lr": 0.01, "eps": 1e-6}}),
        ("--workers 2 --cpus 1 --shards 2", {"checkpoint": False}),
    ],
)
def test_a_layer_that_is_unfrozen_later_trains_from_then_on(tmp_path, flags, settings):
    job = stateful(tmp_path, "unfreezing", processes.Job, **settings)
    log = job.train(flags).log
    assert log.count("has unfrozen") == 1, log
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_server_and_its_worker_go_on_after_a_layer_is_unfrozen(tmp_path):
    job = stateful(tmp_path, "unfreezing", processes.Job)
    with job.serve() as (server, address):
        with job.start("worker", "--server", address, "--cpus", 2) as worker:
            worker.finish()
        server.finish()
    assert_equals_plain_loop(job)


def test_a_teacher_local_buffers_and_a_gradient_penalty_match_in_groups(tmp_path):
    optimizer = {"name": "sgd", "lr": 0.01}
    settings = {"batch_size": 8, "group_size": 2, "epochs": 3, "optimizer": optimizer}
    job = Job(tmp_path, "stateful.py:Distillation", **settings)
    job.train_apart("--workers 2 --cpus 1")
    del job.settings["group_size"]
    assert_equals_plain_loop(job)


def test_a_backward_within_step_leaves_the_other_groups_gradients_alone(tmp_path):
    job = Job(tmp_path, "stateful.py:StrayGradients", batch_size=8, group_size=4, epochs=1)
    job.train("--cpus 1")
    del job.settings["group_size"]
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_predictions_may_outgrow_a_message(tmp_path):
    args = {"mebibytes": 3, "samples": 88}
    job = Job(tmp_path, "stateful.py:LargePredictions", args=args, batch_size=88, epochs=1)
    with job.serve() as (server, address):
        with job.start("worker", "--server", address, "--cpus", 1) as worker:
            worker.finish()
        server.finish()
    assert job.records("eval")[0]["metric/right"] == 88


@pytest.mark.parametrize(
    ("task", "settings", "phrases"),
    [
        ("TiedByStorage", {}, ['"0.weight" and "2.weight"', "take the view in forward"]),
        ("PartlyCounted", {}, ['leaves out the loss "mean"', "number of samples"]),
        pytest.param(
            "LargeStatistic",
            {"group_size": 4},
            ['"running_mean"', "255 MiB"],
            marks=pytest.mark.long,
        ),
        ("LargePredictions", {"args": {"mebibytes": 128, "samples": 1}}, ["sample 0", "128 MiB"]),
    ],
)
def test_what_cannot_be_trained_is_named_with_a_remedy(tmp_path, task, settings, phrases):
    job = Job(tmp_path, f"stateful.py:{task}", batch_size=8, epochs=1, **settings)
    log = job.train("--cpus 1", exit_code=2).log
    assert all(phrase in log for phrase in phrases), log


def test_a_native_crash_shows_the_python_stack(tmp_path):
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    job = Job(tmp_path, "stateful.py:Aborts", batch_size=8, epochs=1)
    log = job.train("--cpus 1", exit_code=-signal.SIGABRT).log
    assert "Aborted" in log
    assert "stateful.py" in log
