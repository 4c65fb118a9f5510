"""gradsum.train, from a script and from a notebook."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradsum
from gradsum._class_digest import digest_of
from gradsum._record_reader import RecordReader
from processes import DEADLINE_SECONDS, living_processes, wait_until

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"
# It has no guard for __main__, and its samples and its counter are objects of its own classes.
SCRIPT = """
import dataclasses, json, signal, sys, time
import torch, gradsum

# A test run in the background inherits an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOPE = {slope}

@dataclasses.dataclass
class Sample:
    x: float

class Counter:
    def __init__(self):
        self.calls = 0

class Line(gradsum.Task):
    def model(self):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        model.counter = Counter()
        return model
    def dataset(self, split):
        return [Sample(float(i)) for i in range(4)] if split == "train" else None
    def collate(self, samples):
        return torch.tensor([[sample.x] for sample in samples])
    def compute_loss(self, model, batch):
        return (model(batch) - SLOPE * batch).square()
    def step(self, model, batch):
        if (self.folder / "slow").exists():
            time.sleep(0.05)
        model.counter.calls += 1
        loss = self.compute_loss(model, batch)
        return gradsum.Output({{"loss": loss}}, {{"calls": model.counter.calls}})
    def save(self, model, folder):
        (folder / "slope").write_text(str(model.weight.item()))

settings = dict(batch_size=4, optimizer=dict(name="sgd", lr=1e-3), cpus=1) | json.loads(sys.argv[1])
seen = []
result = gradsum.train(Line, out="run", on_record=seen.append, **settings)
print(json.dumps([[r["step"] for r in seen], len(result.records), result.weights["weight"].item()]))
"""


def start_script(folder, slope=2, **settings):
    (folder / "script.py").write_text(SCRIPT.format(slope=slope))
    command = [sys.executable, "script.py", json.dumps(settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes)


def finish(script):
    try:
        return script.communicate(timeout=DEADLINE_SECONDS)
    finally:
        script.kill()


def steps_logged(folder):
    log = folder / "run/metrics.jsonl"
    return len(log.read_text().splitlines()) if log.exists() else 0


@pytest.mark.long
def test_ctrl_c_saves_the_run_and_the_same_script_goes_on(tmp_path):
    (tmp_path / "slow").touch()
    script = start_script(tmp_path, steps=10**6, cpus=2, loaders=1)
    wait_until(lambda: steps_logged(tmp_path) > 2 or script.poll() is not None, "it trains")
    os.killpg(script.pid, signal.SIGINT)
    assert finish(script)[1].endswith("KeyboardInterrupt\n")
    (checkpoint,) = tmp_path.glob("run/checkpoints/step-*")
    saved = int(checkpoint.name.removeprefix("step-"))

    refusal = finish(start_script(tmp_path, slope=3, steps=saved + 3))[1]
    assert "InputError" in refusal
    assert "allow_change=['task']" in refusal
    assert len(list(tmp_path.glob("run/task-*"))) == 1

    output, log = finish(start_script(tmp_path, steps=saved + 3))
    assert f"{saved + 3}/{saved + 3}" in log, log
    seen, records, weight = json.loads(output)
    assert (seen, records) == ([saved + 1, saved + 2, saved + 3], saved + 3)
    # The mean of x squared is 3.5.
    assert weight == pytest.approx(2 - 2 * (1 - 7e-3) ** (saved + 3), rel=1e-4)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["metric/calls"] == saved + 3

    # The run's folder has the class, wherever that folder goes.
    (tmp_path / "script.py").unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    gradsum.Result(moved, [], {}).export(tmp_path / "saved")
    assert float((tmp_path / "saved/slope").read_text()) == weight


@pytest.mark.long
def test_the_job_ends_with_its_caller(tmp_path):
    (tmp_path / "slow").touch()
    script = start_script(tmp_path, steps=10**6)
    wait_until(lambda: steps_logged(tmp_path) > 2 or script.poll() is not None, "it trains")
    job = int(Path(f"/proc/{script.pid}/task/{script.pid}/children").read_text())
    script.kill()
    finish(script)
    wait_until(lambda: not living_processes(job), "the job has ended")
    assert any(tmp_path.glob("run/checkpoints/step-*"))


def make_task(fails_at=None, data=None):
    class Line(gradsum.Task):
        def model(self):
            return torch.nn.Linear(1, 1)

        def dataset(self, split):
            return torch.ones(4, 1) if data is None else data

        def step(self, model, batch):
            return model(batch) * (1 // (gradsum.progress().steps_done != fails_at))

    return Line


@pytest.mark.long
def test_errors_are_exceptions(tmp_path):
    settings = {"out": tmp_path / "run", "cpus": 1, "optimizer": "sgd", "steps": 10**6}
    with pytest.raises(gradsum.InputError, match=r'^gradsum.train: .*did you mean "batch_size"'):
        gradsum.train(make_task(), batchsize=4, **settings)
    with pytest.raises(gradsum.TrainingError, match=r"(?s)ZeroDivisionError.*return model\(batch"):
        gradsum.train(make_task(fails_at=2), batch_size=4, **settings)

    def tracker(record):
        if record["step"] > 2:
            raise ConnectionError("the tracker is down")

    with pytest.raises(ConnectionError):
        gradsum.train(make_task(), batch_size=4, on_record=tracker, allow_change="task", **settings)
    assert max(tmp_path.glob("run/checkpoints/step-*")).name > "step-00000002"


@pytest.mark.long
def test_a_refused_call_leaves_the_runs_class_as_it_was(tmp_path):
    settings = {"out": tmp_path, "cpus": 1, "optimizer": "sgd", "steps": 1, "batch_size": 4}
    gradsum.train(make_task(data=torch.ones(4, 1)), **settings)
    (file,) = tmp_path.glob("task-*")
    stored = file.read_bytes()
    with pytest.raises(gradsum.InputError, match=r"allow_change=\['data'"):
        gradsum.train(make_task(data=torch.zeros(4, 1)), **settings | {"steps": 2})
    assert [path.read_bytes() for path in tmp_path.glob("task-*")] == [stored]


def test_what_cannot_be_sent_is_refused_before_a_job_starts(tmp_path):
    with pytest.raises(gradsum.InputError, match="needs the class Line itself"):
        gradsum.train(make_task()(), out=tmp_path)
    with pytest.raises(gradsum.InputError, match="args holds a value of type object"):
        gradsum.train(make_task(), out=tmp_path, args={"data": object()})
    with pytest.raises(gradsum.InputError, match="can't be sent to the job's processes"):
        gradsum.train(make_task(fails_at=(step for step in [1])), out=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_class_has_the_same_digest_until_its_code_or_its_settings_change():
    def digest(cell, name="cell"):
        variables = {"__name__": "__main__", "torch": torch}
        exec(compile(cell, name, "exec"), variables)
        return digest_of(variables["Task"])

    cell = """
settings, unused, data = {"lr": 0.1}, 1, torch.rand(3)
network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.LeakyReLU(0.5))
def helper(): return settings["lr"] + network(data).sum()
class Task:
    def step(self): return 2 * helper()
"""
    same = [cell.replace("}, 1,", "}, 2,"), "\n# A comment\n" + cell, cell + "network.eval()"]
    assert {digest(text, "another cell") for text in same} == {digest(cell)}
    edits = [("0.1", "0.2"), ("2 *", "3 *"), ("] +", "] -"), ("rand(3)", "rand(4)")]
    edits += [("2, 8", "2, 9"), ("LeakyReLU", "ELU"), ("0.5", "0.4")]
    assert len({digest(cell), *(digest(cell.replace(*edit)) for edit in edits)}) == 8


def test_records_come_once_each_although_a_resume_cuts_the_log_back(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_text('{"step": 1}\n{"step": 2}\n')
    reader = RecordReader(log)
    log.write_text('{"step": 1}\n{"step": 2, "again": 1}\n{"step": 3}\n{"st')
    assert reader.read_new() == [{"step": 2, "again": 1}, {"step": 3}]
    with log.open("a") as file:
        file.write('ep": 4}\n')
    assert reader.read_new() == [{"step": 4}]


def test_importing_gradsum_imports_no_other_library():
    code = "import sys, gradsum; print({'torch', 'transformers', 'lightning'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], timeout=DEADLINE_SECONDS)
    assert printed == b"set()\n"


@pytest.mark.long
def test_the_example_notebook_trains_and_plots_its_records(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=DEADLINE_SECONDS, kernel_name="python3")
    client.execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("100%" in output.get("text", "") for output in outputs)
    assert float(outputs[-1]["data"]["text/plain"]) > 0.9
