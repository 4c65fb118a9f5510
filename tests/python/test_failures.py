"""How a job ends when its task fails."""

import re

import pytest

from forked import Job


@pytest.mark.parametrize(
    "place", ["forward", pytest.param("backward", marks=pytest.mark.long), "sample"]
)
def test_an_exception_reaches_the_servers_log(tmp_path, place):
    job = Job(tmp_path, "regression.py:Faulty", args={"place": place}, batch_size=4, epochs=1)
    with job.serve() as (server, address):
        with job.start("worker", "--server", address, "--cpus", 2) as worker:
            worker.finish(1)
        log = server.finish(1).log
    assert "ValueError: the planted fault" in log
    assert re.search(r'Traceback.*regression\.py", line \d+, in fail', log, re.DOTALL)
    assert re.search(r"worker.*cpu.*samples.* 13\b", log), log
    assert ("can't load sample 13" in log) == (place == "sample")
    assert ("[2, 4] float32" in log) == (place == "forward")


@pytest.mark.long
def test_a_misspelt_argument_is_bad_usage(tmp_path):
    job = Job(tmp_path, "regression.py:Faulty", args={"plaec": "sample"}, batch_size=8, epochs=1)
    log = job.train("--cpus 1", exit_code=2).log
    assert re.search(r'job\.yaml:1.*did you mean "place"', log), log
    assert "Traceback" not in log
