"""These tests need two GPUs: those of scripts/with-simulated-gpus, or the GPU kit's real ones."""

import sys
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("live_job", "plain_loop", "plain_tables", "processes")
torch.set_num_threads(1)
# As in a job, a task file may import its neighbours.
sys.path.append(str(Path(__file__).parents[1] / "python/tasks"))
