"""`gradsum export` with --with-task and --best."""

import json

import pytest
import torch
from safetensors.torch import load_file

from forked import Job

TASK = """
import json, torch, gradsum

class Saving(gradsum.Task):
    checkpointed = ("total",)

    def __init__(self):
        self.total, self.calls = torch.zeros(()), 0
    def model(self):
        return torch.nn.Linear(1, 1, bias=False)
    def dataset(self, split):
        return torch.ones(4, 1)
    def step(self, model, batch):
        self.calls += 1
        # Evaluation is best after the third step.
        return model(batch) if model.training else abs(gradsum.progress().steps_done - 3.0)
    def after_update(self, model):
        self.total += model.weight.sum()
    def save(self, model, folder):
        (folder / "inner").mkdir()
        state = [model.weight.item(), self.total.item(), self.calls, model.training]
        (folder / "inner/state.json").write_text(json.dumps(state))
        assert not (self.folder / "fail").exists()
"""


def make_job(folder, **settings):
    (folder / "saving.py").write_text(TASK)
    sgd = {"name": "sgd", "lr": 1.0}
    job = Job(folder, "./saving.py:Saving", batch_size=4, epochs=5, optimizer=sgd, **settings)
    job.train("--cpus 1")
    return job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("saving"), checkpoint={"best": {"min": "loss"}})


@pytest.mark.parametrize(("flags", "steps"), [((), 5), (("--best",), 3)])
def test_save_gets_the_weights_and_the_tasks_state_of_that_step(job, tmp_path, flags, steps):
    # Each step takes 1 off the weight.
    start = load_file(job.out / "model.safetensors")["weight"].item() + 5
    total = sum(start - step for step in range(1, steps + 1))
    job.gradsum("export", "run", tmp_path / "saved", "--with-task", *flags)
    saved = json.loads((tmp_path / "saved/inner/state.json").read_text())
    assert saved == [pytest.approx(start - steps), pytest.approx(total), steps, False]

    job.gradsum("export", "run", tmp_path / "model.pt", *flags)
    assert torch.load(tmp_path / "model.pt")["weight"].item() == pytest.approx(start - steps)


@pytest.mark.long
def test_files_are_replaced_only_with_force_and_only_by_a_save_that_succeeds(job, tmp_path):
    (tmp_path / "inner").mkdir()
    for name in ("notes.txt", "inner/state.json"):
        (tmp_path / name).write_text("mine")
    command = ("export", "run", tmp_path, "--with-task")
    assert "--force" in job.gradsum(*command, exit_code=2).log
    assert "holds a run" in job.gradsum("export", "run", "run", *command[3:], exit_code=2).log

    (job.folder / "fail").touch()
    job.gradsum(*command, "--force", exit_code=1)
    (job.folder / "fail").unlink()
    assert (tmp_path / "inner/state.json").read_text() == "mine"

    job.gradsum(*command, "--force")
    assert (tmp_path / "inner/state.json").read_text() != "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inner", "notes.txt"]


@pytest.mark.long
def test_a_run_with_no_checkpoint_has_no_best_and_no_state(tmp_path):
    job = make_job(tmp_path, checkpoint=False)
    assert "no best checkpoint" in job.gradsum("export", "run", "a.pt", "--best", exit_code=2).log
    assert '"total"' in job.gradsum("export", "run", "saved", "--with-task", exit_code=2).log
    assert not (tmp_path / "saved").exists()
