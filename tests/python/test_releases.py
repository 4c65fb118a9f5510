"""The programs, the Python package and torch must be of matching releases."""

import torch

import gradsum
from processes import Job


def test_the_package_has_the_programs_version(tmp_path):
    job = Job(tmp_path, "regression.py:Regression")
    assert job.gradsum("--version").output.split()[-1] == gradsum.__version__


def test_another_torch_release_is_refused_by_name(tmp_path, monkeypatch):
    other = tmp_path / "site/torch-1.13.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 1.13.1\n")
    monkeypatch.setenv("PYTHONPATH", str(other.parent))
    job = Job(tmp_path, "regression.py:Regression", batch_size=4, steps=1)
    log = job.train("--cpus 1", exit_code=2).log
    assert f"built against torch {torch.__version__.partition('+')[0]}" in log
    assert "has torch 1.13.1" in log
