"""What can't give the one-device result stops the run with its cause, and the advice works."""

import re

import pytest
from safetensors.torch import load_file

from forked import Job
from marks import long
from plain_loop import (
    RTOL,
    assert_equals_plain_loop,
    assert_same_state,
    assert_steps_equal_plain_loop,
    train_plainly,
)

SETTINGS = {"batch_size": 6, "epochs": 1}
THREE = "--workers 3 --cpus 1"
MENDED = {"args": {"mended": True}}


def refusal(folder, task, flags=THREE, **settings):
    job = Job(folder, f"faulty.py:{task}", **(SETTINGS | settings))
    return job, job.train_apart(flags, exit_code=2).log.partition("error:")[2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("HiddenDivisor", r"hidden divisor.*Mean\.of\(.*floor=1"),
        ("RareHiddenDivisor", "hidden divisor"),
        ("LateHiddenDivisor", '"late".*hidden divisor'),
        ("DivisorInASum", "hidden divisor.*term of its own"),
        ("CountedSamples", '"seen".*Count steps'),
        ("AlreadyAMean", r"already a mean.*Mean\.of"),
        ("LostBackground", r"count is 0.*Mean\.of"),
        ("OtherThanTheReference", "reference_loss"),
        ("SummedPenalty", '"penalty".*plain scalar'),
        ("RootAsAMetric", 'metric "rms".*evaluate'),
        ("CollectedMetric", r'"self\.squares".*predictions'),
        ("OwnBackward", r"calls backward.*autograd\.grad"),
        ("OwnAllReduce", r"gradsum\.Mean"),
        ("RunningCenter", r'"2\.center".*BatchNorm'),
        ("AverageBesideTheModel", r'"self\.average.*submodule'),
        ("SparseBuffer", '"graph".*persistent=False'),
        ("LeftInEvalMode", r"eval mode.*model\.train\(\)"),
        ("NormInALoop", "loop over its samples"),
    ],
)
def test_mending_the_task_as_advised_gives_the_one_device_result(tmp_path, task, cause):
    _, error = refusal(tmp_path / "faulty", task)
    assert re.search(cause, error, re.DOTALL), error
    job = Job(tmp_path / "mended", f"faulty.py:{task}", **SETTINGS, **MENDED)
    job.train_apart(THREE)
    assert_equals_plain_loop(job)


@pytest.mark.parametrize(
    ("task", "faulty", "cause", "mended"),
    [
        ("Contrastive", {}, "couples samples.*group_size", {"group_size": 3}),
        long("Dice", {}, "couples samples.*group_size", {"group_size": 3}),
        long("Padded", {}, "padding.*fixed size", MENDED),
        long("ClippingHook", {}, "hook.*clip_grad_norm", MENDED | {"clip_grad_norm": 0.5}),
        ("BareSqueeze", {"batch_size": 4}, "one sample.*squeeze", MENDED | {"batch_size": 4}),
        long("HiddenDivisor", {"group_size": 2}, "hidden divisor", MENDED | {"group_size": 2}),
        long("DivisorInASum", {"group_size": 2}, "hidden divisor", MENDED | {"group_size": 2}),
        long("AlreadyAMean", {"group_size": 2}, "already a mean", MENDED | {"group_size": 2}),
        long(
            "EvenCalls",
            {"batch_size": 12, "group_size": 4},
            "group_size: 6 and drop_last: true",
            {"batch_size": 12, "group_size": 6, "drop_last": True},
        ),
    ],
)
def test_changing_the_job_as_advised_gives_the_one_device_result(
    tmp_path, task, faulty, cause, mended
):
    _, error = refusal(tmp_path / "faulty", task, **faulty)
    assert re.search(cause, error, re.DOTALL), error
    job = Job(tmp_path / "mended", f"faulty.py:{task}", **(SETTINGS | mended))
    job.train_apart(THREE)
    job.settings.pop("group_size", None)
    assert_steps_equal_plain_loop(job)


def test_state_that_depends_on_the_samples_is_exact_on_one_device(tmp_path):
    _, error = refusal(tmp_path / "three", "RunningCenterAsANumber")
    assert re.search('attribute "2.center".*one device', error, re.DOTALL), error
    job = Job(tmp_path / "one", "faulty.py:RunningCenterAsANumber", **SETTINGS)
    job.train("--cpus 1")
    assert_equals_plain_loop(job)


@pytest.mark.long
def test_a_dataset_that_seeds_its_generator_as_advised_is_the_same_on_any_layout(tmp_path):
    assert "generator of its own" in refusal(tmp_path / "faulty", "DatasetsOwnGenerator")[1]
    weights = []
    for workers in (1, 3):
        job = Job(tmp_path / str(workers), "faulty.py:DatasetsOwnGenerator", **SETTINGS, **MENDED)
        job.train_apart(f"--workers {workers} --cpus 1")
        weights.append(load_file(job.out / "model.safetensors"))
    assert_same_state(*weights)


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        ("RandomHiddenDivisor", {}, 'loss "loss"'),
        long("HardestSamples", {"args": {"size": 48}, "batch_size": 24}, "couples samples"),
        long("LargestSeen", {}, 'attribute "scale"'),
        long("LargeBank", {}, r'"self\.bank"'),
        long("Mixup", {}, "mixup.*group_size"),
        long("StepsOwnGenerator", {}, r'generator of its own, in the attribute "self\.generator"'),
        long("MisnamedCollate", {}, r'"collate_fn".*collate\(samples\)'),
        ("UnsendablePredictions", {}, "before the first step.*can't be sent"),
        ("RootAsAMetric", MENDED | {"checkpoint": {"best": {"min": "RMS"}}}, 'did you mean "rms"'),
        long(
            "WithoutAnEvaluationLoss", MENDED | {"checkpoint": {"best": {"min": "loss"}}}, "lacks"
        ),
    ],
)
def test_a_fault_is_found_before_the_first_step(tmp_path, task, settings, cause):
    job, error = refusal(tmp_path, task, **settings)
    assert re.search(cause, error, re.DOTALL), error
    assert not (job.out / "metrics.jsonl").exists() or job.records("train") == []


@pytest.mark.parametrize(
    ("how", "start", "steps_kept", "doubted_after"),
    [
        long("branch", 4, 3, None),
        long("weight", 4, 3, None),
        ("factor", 4, 8, 0),
        long("factor", 10, 11, 8),
    ],
)
def test_samples_that_meet_only_later_stop_the_run(tmp_path, how, start, steps_kept, doubted_after):
    job, error = refusal(tmp_path, "LateCoupling", args={"how": how, "start": start})
    assert "couples samples" in error
    assert job.checkpoints() == [steps_kept]
    doubted = re.search(r"steps after step (\d+) may be affected", error)
    assert (doubted and int(doubted[1])) == doubted_after


@pytest.mark.long
def test_a_loss_is_exact_until_it_bends(tmp_path):
    job, error = refusal(tmp_path, "Flooding", epochs=20)
    assert 'loss "loss"' in error
    losses = [record["loss"] for record in job.records("train")]
    plain = [step["loss"] for step in train_plainly(job.settings).steps]
    assert losses
    assert losses == pytest.approx(plain[: len(losses)], rel=RTOL)


def test_samples_that_one_device_could_not_stack_are_named(tmp_path):
    job, error = refusal(tmp_path, "MissingView")
    assert "a sequence of 2 in sample 10" in error
    assert job.checkpoints() == [1]


@pytest.mark.long
def test_the_steps_before_a_late_fault_are_kept(tmp_path):
    job, _ = refusal(tmp_path, "LateHiddenDivisor")
    assert job.checkpoints() == [2]
    assert len(job.records("train")) == 2


@pytest.mark.long
def test_verify_false_turns_the_check_off(tmp_path):
    job = Job(tmp_path, "faulty.py:HiddenDivisor", verify=False, **SETTINGS)
    assert "checking" not in job.train_apart(THREE).log


@pytest.mark.long
def test_an_evaluation_without_a_loss_logs_none(tmp_path):
    job = Job(tmp_path, "faulty.py:WithoutAnEvaluationLoss", **SETTINGS, **MENDED)
    job.train("--cpus 1")
    assert {"loss", "metric/rms"} & job.records("eval")[0].keys() == {"metric/rms"}


@pytest.mark.long
def test_a_parameter_that_forward_changes_by_its_samples_is_refused_on_one_device(tmp_path):
    _, error = refusal(tmp_path, "MaxNorm", flags="--cpus 1")
    assert re.search(r'"2\.rows\.weight".*after_update', error, re.DOTALL), error
