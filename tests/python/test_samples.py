"""Fetching and collating, in the device's process and in loaders."""

import collections
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from gradsum._collate import collate
from gradsum._pipe import encode
from small_task import failure_of, request_for

Pair = collections.namedtuple("Pair", "image boxes")

AUGMENTED = """
ragged = ("view", "marked")
def sample(self, index):
    if index == 50:
        raise OSError("unreadable") from KeyError("the cause")
    if index == 51:
        raise gradsum.InputError("no such file")
    if index == 52:
        os._exit(9)
    return {
        "draws": torch.tensor([torch.rand(()), np.random.rand(), random.random()]),
        "view": torch.rand(4, 6, 3).permute(2, 0, 1)[:, : index % 3].bfloat16(),
        "marked": torch.ones(2).as_subclass(Marked),
        "pid": os.getpid(),
    }
def collate(self, samples):
    return super().collate(samples) | {"mix": torch.rand(())}
"""
MARKED = "class Marked(torch.Tensor): pass"


def draw():
    return torch.rand(()).item(), np.random.rand(), random.random()


def test_a_sample_depends_on_its_own_seed_alone(make_workload):
    workload = make_workload(AUGMENTED, prelude=MARKED)
    together = workload.data.take(request_for(1, 2)).collated["draws"]
    alone = workload.data.take(request_for(2)).collated["draws"]
    assert torch.equal(together[1], alone[0])
    assert len(together.unique()) == 6


DRAWING = """
from torch.utils.data import Subset, TensorDataset
def drawing(base):
    return type("Drawing", (base,), {"__getitem__": lambda self, index: random.randrange(10**6)})
"""


@pytest.mark.parametrize(
    "dataset",
    [
        "drawing(list)([0] * 3)",
        "drawing(TensorDataset)(torch.ones(3))",
        "TensorDataset(torch.ones(3), torch.ones(3).as_subclass(drawing(torch.Tensor)))",
        "Subset(drawing(list)([0] * 3), [2, 1, 0])",
        "Subset(range(10**6), drawing(list)([0] * 3))",
    ],
)
def test_a_plain_container_that_hides_a_draw_is_seeded(make_workload, dataset):
    body = f"def dataset(self, split): return {dataset}\ndef collate(self, samples): return samples"
    workload = make_workload(body, prelude=DRAWING)
    together = workload.data.take(request_for(1, 2)).collated
    assert together[0] != together[1]
    assert workload.data.take(request_for(2)).collated == together[1:]


def test_taking_a_batch_leaves_no_trace_in_the_draws_of_the_next_pass(make_workload):
    workload = make_workload(AUGMENTED, prelude=MARKED)
    workload.seed(2**64 - 1)
    expected = draw()
    workload.data.take(request_for(1, 2))
    workload.seed(2**64 - 1)
    assert draw() == expected


def test_loaders_give_the_same_batches_and_errors_and_report_their_death(make_workload):
    here = make_workload(AUGMENTED, prelude=MARKED)
    there = make_workload(AUGMENTED, prelude=MARKED, loaders=2)
    there.data.prefetch([request_for(8, 9), request_for(50)])
    there.data.prefetch([request_for(*range(5)), request_for(8, 9)])
    for request in (request_for(*range(5)), request_for(7, split="eval"), request_for(8, 9)):
        got, expected = there.data.take(request).collated, here.data.take(request).collated
        assert os.getpid() not in got.pop("pid")
        del expected["pid"]
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert type(got["marked"][0]).__name__ == "Marked"

    for workload in (here, there):
        is_input_error, text = failure_of(lambda w=workload: w.data.take(request_for(49, 50)))
        assert not is_input_error
        assert text.startswith("OSError: unreadable\ncan't load sample 50 of the train set\n")
        assert "KeyError: 'the cause'" in text
        assert 'case.py", line' in text
        failure = failure_of(lambda w=workload: w.data.take(request_for(51)))
        assert failure == (True, "can't load sample 51 of the train set: no such file")

    assert "exited with code 9" in failure_of(lambda: there.data.take(request_for(52)))[1]


def test_a_view_is_sent_without_its_storage():
    data = torch.zeros(1000, 1000)
    assert len(encode([data[3], data[:, 3]])) < 10_000


def test_the_default_collate_is_pytorchs():
    samples = [{"a": Pair(np.ones(2), (i, 0.5)), "b": [torch.ones(i + 1)[0]]} for i in range(3)]
    got, expected = collate(samples, ()), default_collate(samples)
    torch.testing.assert_close(got, expected)
    assert (type(got["a"]), type(got["a"].boxes)) == (Pair, list)


@pytest.mark.parametrize(
    ("make", "ragged", "read"),
    [
        (lambda image, boxes: {"image": image, "boxes": boxes}, "boxes", lambda b: b.values()),
        (Pair, ("boxes",), tuple),
        (Pair, (1,), tuple),
        (lambda *fields: fields, (1,), tuple),
        (
            lambda image, boxes: (image, {"boxes": boxes}),
            ["boxes"],
            lambda b: (b[0], b[1]["boxes"]),
        ),
    ],
)
def test_ragged_fields_keep_one_entry_per_sample(make, ragged, read):
    images, boxes = read(collate([make(torch.ones(3), torch.ones(n, 4)) for n in (2, 0)], ragged))
    assert images.shape == (2, 3)
    assert [entry.shape for entry in boxes] == [(2, 4), (0, 4)]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (
            "{'boxes': torch.ones(index // 9, 4)}",
            'field "boxes" is [1, 4] float32 in sample 9 but [0, 4] float32 in sample 7; '
            "add 'boxes' to the task's ragged",
        ),
        ("(0, [1] * (index // 9 + 1))", "field 1 is a list of 2 in sample 9 but a list of 1"),
        ("{'a': 1} if index < 9 else {'b': 1}", "the keys ['b'] in sample 9"),
        ("{'a': 1 if index < 9 else None}", 'field "a" is None in sample 9'),
        ("{'a': object()}", 'field "a" is a value of type object, which can\'t be stacked'),
    ],
)
def test_a_collate_error_names_the_sample_and_the_field(make_workload, sample, expected):
    workload = make_workload(f"def sample(self, index): return {sample}")
    is_input_error, text = failure_of(lambda: workload.data.take(request_for(7, 8, 9)))
    assert is_input_error
    assert expected in text


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("torch.utils.data.DataLoader([1])", "a DataLoader"),
        ("iter([1])", "__len__ and __getitem__"),
    ],
)
def test_a_dataset_without_an_index_is_refused(make_workload, dataset, expected):
    body = f"def dataset(self, split): return {dataset}"
    is_input_error, text = failure_of(lambda: make_workload(body))
    assert is_input_error
    assert expected in text


def test_a_dataset_is_described_by_its_size_and_fingerprint(make_workload):
    assert make_workload().data.describe("eval") == (100, 0)
    assert make_workload("def dataset(self, split): pass").data.describe("eval") == (0, 0)
    first, second = (make_workload(prelude=f"Items.fingerprint = '{v}'") for v in "ab")
    assert 0 != first.data.describe("train")[1] != second.data.describe("train")[1]
