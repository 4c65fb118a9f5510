"""Source text for the unit tests' tasks."""

import textwrap

import pytest

from gradsum._errors import describe
from gradsum._progress import AT_START

ORIGINS = {
    "task": "job.yaml:1",
    "args": "job.yaml:2",
    "args.widht": "job.yaml:3",
    "spelling.args.name": "2024_01",
}

PRELUDE = """
import os, random, sys
import gradsum, numpy as np, torch
from torch import nn

class Items:
    def __init__(self, get):
        self.get = get
    def __len__(self):
        return 100
    def __getitem__(self, index):
        return self.get(index)

class Base(gradsum.Task):
    def model(self):
        return nn.Linear(3, 1)
    def sample(self, index):
        return torch.full([3], float(index))
    def dataset(self, split):
        return Items(self.sample)
    def step(self, model, batch):
        return model(batch)
"""


def write_case(file, prelude, body):
    file.write_text(
        f"{prelude}\nclass Case(Base):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    )


def request_for(*indices, split="train", progress=AT_START):
    return split, list(indices), [2**64 - 1 - index for index in indices], progress


def failure_of(action):
    """Return whether it is the user's mistake, and the text that the server would log."""
    with pytest.raises((Exception, SystemExit)) as caught:
        action()
    return describe(caught.value)
