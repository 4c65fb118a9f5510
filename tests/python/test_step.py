"""What goes into a task's step, and what may come out."""

import collections
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from gradsum import InputError, Mean, Sum
from gradsum._batch import to_device
from gradsum._plain_bytes import decode, encode
from gradsum._predictions import encode_predictions
from gradsum._terms import Form, expand_terms
from small_task import failure_of, request_for

Pair = collections.namedtuple("Pair", "first second")

PREDICTING = """
def step(self, model, batch):
    return gradsum.Output(predictions=batch[:2, 0])
def evaluate(self, predictions):
    return {"last": predictions[-1]}
"""


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, self


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        (Mean(6, 2, weight=3, floor=4, eps=5, min_count=7), (Form.MEAN, 6, 2, 3, 4, 5, 7)),
        (Sum(np.int64(6), weight=2), (Form.SUM, 6, 0, 2, 0, 0, 0)),
        (0.5, (Form.SCALAR, 0.5, 4, 1, 0, 0, 0)),
        (Mean.of(torch.tensor(30000.0).half(), 4), (Form.MEAN, 120000, 4, 1, 0, 0, 0)),
        (Mean.of(3.0, torch.tensor(0), floor=2, weight=5), (Form.MEAN, 6, 0, 5, 2, 0, 0)),
        (Mean.of(torch.tensor(math.nan), 0), (Form.MEAN, 0, 0, 1, 0, 0, 0)),
        (torch.ones(7, 143).bfloat16(), (Form.MEAN, 1001, 1001, 1, 0, 0, 0)),
        (torch.tensor([True, False]), (Form.MEAN, 1, 2, 1, 0, 0, 0)),
        (torch.ones(0), (Form.MEAN, 0, 0, 1, 0, 0, 0)),
    ],
)
def test_a_term_becomes_a_total_and_a_count(term, expected):
    assert tuple(map(float, expand_terms({"a": term}, "losses", samples=4)["a"])) == expected


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([1.0], "must be a dict"),
        ({1: 1.0}, "names as keys"),
        ({"a\udc80": 1.0}, "not valid Unicode"),
        ({"a": None}, "not None"),
        ({"a": Mean(torch.ones(3), 3)}, r"total of losses\[.a.\] has the shape \[3\]"),
        ({"a": Mean(1, 1, weight=torch.ones(()))}, "multiply the total"),
    ],
)
def test_a_malformed_term_is_refused(terms, expected):
    with pytest.raises(InputError, match=expected):
        expand_terms(terms, "losses", samples=4)


def test_a_bare_tensor_is_the_loss(make_workload):
    workload = make_workload()
    losses, *rest = workload.step(workload.data.take(request_for(1, 2)), False)
    assert (list(losses), *rest) == (["loss"], {}, [], {}, b"")
    workload.backward(losses["loss"].total)
    assert workload.state()[0][1].grad.tolist() == [[3, 3, 3]]


def test_an_error_in_step_shows_the_batchs_shapes(make_workload):
    workload = make_workload("def sample(self, index): return torch.ones(5)")
    is_input_error, text = failure_of(
        lambda: workload.step(workload.data.take(request_for(1)), False)
    )
    assert not is_input_error
    assert text.startswith("RuntimeError: ")
    assert "batch is [1, 5] float32" in text


def test_tensors_anywhere_in_a_batch_are_moved():
    one = torch.ones(1)
    nest = collections.UserDict(a=[Pair((one, "text"), Frozen(SimpleNamespace(b=Holder([one]))))])
    moved, packed = to_device([nest, pack_sequence([one])], torch.device("meta"), preserve=False)
    assert type(moved) is collections.UserDict
    assert moved["a"][0].first[0].is_meta
    assert moved["a"][0].second.value.b.value[0].is_meta
    assert (packed.data.is_meta, packed.batch_sizes.is_meta) == (True, False)
    assert nest["a"][0].first[0] is one


def test_a_preserved_batch_survives_a_step_that_changes_it(make_workload):
    workload = make_workload("""
        def sample(self, index): return {"x": 1.0}
        def step(self, model, batch): return batch.pop("x").mul_(2)
    """)
    batch = workload.data.take(request_for(0))
    assert [workload.step(batch, True)[0]["loss"].total for _ in range(2)] == [2, 2]


def test_predictions_are_needed_only_in_evaluation_and_one_per_sample(make_workload):
    workload = make_workload(PREDICTING)

    def predict(*indices, split="eval"):
        return workload.step(workload.data.take(request_for(*indices, split=split)), False)[2]

    assert predict(1, 2, 3, split="train") == []
    assert workload.evaluate([*map(decode, predict(4, 5))]) == {"last": 5.0}
    with pytest.raises(InputError, match="gave 2 for 3 samples"):
        predict(1, 2, 3)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, -0.0, math.nan, -math.inf, "é\n\udc80", b"\n\0", ["tensor"], ()],
        {(1, "a"): {2: b""}, None: 1.0, b"key": torch.Size([2])},
        [torch.arange(6).reshape(2, 3).T, torch.tensor(1.5).bfloat16(), torch.ones(0, 4).bool()],
        [np.arange(6.0).reshape(2, 3).T, np.float64(2), np.int8(3), np.array(["ab"]), np.ones(0)],
    ],
)
def test_a_prediction_keeps_its_values_and_types(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize("value", [object(), {1}, Pair(1, 2), np.array([None]), Frozen(1)])
def test_a_prediction_that_is_not_plain_data_is_refused(value):
    with pytest.raises(InputError, match="can't be sent"):
        encode_predictions([value], 1)
