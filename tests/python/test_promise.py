"""A property: any task either trains to a plain loop's result or is refused."""

import pytest

from forked import Job
from plain_loop import assert_equals_plain_loop, make_task

QUICK, ALL = 6, 48


@pytest.mark.parametrize(
    "seed",
    [seed if seed < QUICK else pytest.param(seed, marks=pytest.mark.long) for seed in range(ALL)],
)
def test_a_task_is_exact_or_refused_and_a_sound_one_is_never_refused(tmp_path, seed):
    job = Job(tmp_path, "mixtures.py:Mixture", args={"seed": seed}, batch_size=6, epochs=2)
    allowed = (0,) if make_task(job.settings).is_sound else (0, 2)
    server = job.train_apart(f"--workers {2 + seed % 2} --cpus 1", exit_code=allowed)
    if server.popen.returncode == 0:
        assert_equals_plain_loop(job)
    else:
        assert "Fix: " in server.log
