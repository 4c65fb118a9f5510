"""Tasks that compile, ask for less precision, or can't be repeated."""

import pytest

from plain_loop import assert_equals_plain_loop
from processes import Job


@pytest.mark.long
def test_torch_compile_sees_only_the_shapes_of_training(tmp_path):
    job = Job(tmp_path, "regression.py:Compiled", batch_size=16, epochs=3)
    job.train("--cpus 1 --max-samples 8")
    assert (tmp_path / "graphs").read_text().splitlines() == ["[[8, 4]]"]
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_verify_turns_reduced_precision_off(tmp_path, precision):
    job = Job(
        tmp_path, "regression.py:Reduced", args={"precision": precision}, batch_size=16, steps=1
    )
    assert "changes no loss" in job.gradsum("verify", job.file).output
    assert (tmp_path / "precisions").read_text() == "highest ieee ieee"


@pytest.mark.long
def test_a_deterministic_job_stops_at_an_operation_that_is_not(tmp_path):
    job = Job(tmp_path, "regression.py:Unrepeatable", batch_size=4, epochs=1, deterministic=True)
    assert "take `deterministic: true` out" in job.train("--cpus 1", exit_code=2).log
