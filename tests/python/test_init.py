"""`gradsum init`."""

import json
import shlex

import pytest

from processes import Process


def gradsum(folder, *arguments, exit_code=0):
    with Process(folder, "gradsum", *arguments) as process:
        return process.finish(exit_code)


@pytest.mark.long
def test_the_commands_that_init_prints_work_and_learn(tmp_path):
    printed = gradsum(tmp_path, "init", "it's new").output
    commands = [shlex.split(line) for line in printed.splitlines()[1:]]
    assert [command[:2] for command in commands] == [["gradsum", "verify"], ["gradsum", "train"]]
    for command in commands:
        gradsum(tmp_path, *command[1:])
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["split"] == "eval"
    assert last["metric/accuracy"] > 0.95


def test_init_writes_nothing_beside_a_file_that_it_would_replace(tmp_path):
    (tmp_path / "task.py").write_text("mine")
    assert "task.py is there already" in gradsum(tmp_path, "init", exit_code=2).log
    assert (tmp_path / "task.py").read_text() == "mine"
    assert not (tmp_path / "job.yaml").exists()
