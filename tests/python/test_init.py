"""`gradsum init`, and the check of torch's release that every start of Python makes."""

import json
import shlex

import torch

from processes import Process


def gradsum(folder, *arguments, exit_code=0):
    with Process(folder, "gradsum", *arguments) as process:
        return process.finish(exit_code)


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


def test_another_torch_release_is_refused_by_name(tmp_path, monkeypatch):
    other = tmp_path / "site/torch-1.13.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 1.13.1\n")
    monkeypatch.setenv("PYTHONPATH", str(other.parent))
    gradsum(tmp_path, "init")
    log = gradsum(tmp_path, "verify", "job.yaml", exit_code=2).log
    assert f"built against torch {torch.__version__.partition('+')[0]}" in log
    assert "has torch 1.13.1" in log
