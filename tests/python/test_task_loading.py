import codecs
import os
import subprocess
import sys

import pytest
import torch

from gradsum._workload import Workload
from small_task import failure_of, request_for

SIZED = """
def __init__(self, width, name: str = ""):
    self.kept = (width, name, self.folder)
def collate(self, samples):
    return self.kept
"""


def test_importing_the_package_loads_neither_torch_nor_the_extension():
    code = "import sys, gradsum; assert not {'torch', 'gradsum._core'} & sys.modules.keys()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=60)


@pytest.mark.parametrize("task", ["case.py:Case", "case:Case", "~/case.py:Case"])
def test_a_task_gets_its_args_folder_and_neighbours(make_workload, tmp_path, monkeypatch, task):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "neighbour.py").touch()
    args = '{"width": 4, "name": 202401}'
    workload = make_workload(SIZED, task=task, args=args, prelude="import neighbour")
    assert workload.data.take(request_for(0)).collated == (4, "2024_01", tmp_path)
    assert "case" in sys.modules


@pytest.mark.parametrize(
    ("options", "start", "end"),
    [
        ({"task": "caes.py:Case"}, "job.yaml:1: there is no task file", 'mean "case.py"?'),
        ({"task": "caes:Case"}, "job.yaml:1: there is no module", 'mean "case"?'),
        ({"task": "case.py:Caes"}, "job.yaml:1: case.py has no class", 'mean "Case"?'),
        ({"task": "case.py:Items"}, "job.yaml:1: Items", "subclass of gradsum.Task"),
        ({"task": "case.py"}, "job.yaml:1: ", "FILE.py:Class or module:Class"),
        ({"args": '{"widht": 1}'}, 'job.yaml:3: unknown key "widht"', 'mean "width"?'),
        ({}, "job.yaml:2: args.width is required", "args"),
        (
            {"task": "case.py:Bare", "prelude": "class Bare(gradsum.Task): pass"},
            "job.yaml:1: Bare must define",
            "dataset and model and step",
        ),
    ],
)
def test_a_mistake_in_the_job_names_its_line(make_workload, options, start, end):
    is_input_error, text = failure_of(lambda: make_workload(SIZED, **options))
    assert is_input_error
    assert text.startswith(start)
    assert text.endswith(end)


@pytest.mark.parametrize(
    ("task", "prelude", "first_line"),
    [
        ("case:Case", "import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("case.py:Case", "sys.exit(0)", "SystemExit: 0"),
        ("case.py:Case", "x = = 1", "SyntaxError: invalid syntax"),
    ],
)
def test_a_failing_import_shows_only_the_users_frames(make_workload, task, prelude, first_line):
    is_input_error, text = failure_of(lambda: make_workload(task=task, prelude=prelude))
    assert not is_input_error
    assert text.startswith(first_line)
    assert 'case.py", line' in text
    assert "importlib" not in text
    assert "gradsum/_task_loading" not in text


def test_the_seed_decides_the_model_whatever_the_constructor_draws(make_workload):
    workload = make_workload("def __init__(self): torch.rand(5)", seed=7)
    torch.manual_seed(7)
    assert torch.equal(workload.state()[0][1], torch.nn.Linear(3, 1).weight)


def test_the_source_hash_ignores_line_endings_and_a_byte_order_mark(make_workload, tmp_path):
    original = make_workload().source_hash()
    source = (tmp_path / "case.py").read_bytes()
    (tmp_path / "copy.py").write_bytes(codecs.BOM_UTF8 + source.replace(b"\n", b"\r\n"))
    assert Workload("copy.py:Case", bytes(tmp_path), "", {}, 0, "cpu", 0).source_hash() == original
    assert make_workload("edited = True").source_hash() != original
