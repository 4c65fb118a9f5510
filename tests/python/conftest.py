import sys
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("live_job", "plain_loop", "plain_tables", "processes", "watched_job")
torch.set_num_threads(1)
# As in a job, a task file may import its neighbours.
sys.path.append(str(Path(__file__).with_name("tasks")))


@pytest.fixture
def make_workload(tmp_path, monkeypatch):
    """Makes a Workload of a class `Case` whose body overrides parts of a small regression."""
    from gradsum._workload import Workload
    from small_task import ORIGINS, PRELUDE, write_case

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    workloads = []

    def make(body="pass", *, task="case.py:Case", args="", seed=0, loaders=0, prelude="", shards=0):
        write_case(tmp_path / "case.py", PRELUDE + prelude, body)
        where = task, bytes(tmp_path), args, ORIGINS
        workloads.append(Workload(*where, seed, "cpu", loaders, (8, False, shards)))
        return workloads[-1]

    yield make
    for workload in workloads:
        workload.close()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
