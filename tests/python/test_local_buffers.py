"""Buffers outside the state_dict, on one device."""

import pytest
import torch
from torch import nn

from gradsum._local_buffers import LocalBuffers


def module_with(tensor):
    module = nn.Linear(1, 1)
    module.register_buffer("local", tensor, persistent=False)
    return module, LocalBuffers(module, module.state_dict().values())


def run_pass(buffers, change, attempt):
    buffers.before_pass()
    change()
    buffers.undo()
    return buffers.stage(attempt)


@pytest.mark.parametrize(
    "add",
    [
        lambda module, amount: module.local.add_(amount),
        lambda module, amount: module.local.data.add_(amount),
        lambda module, amount: setattr(module, "local", module.local + amount + 0 * module.bias),
    ],
)
def test_only_the_first_pass_of_a_committed_attempt_lasts(add):
    module, buffers = module_with(torch.zeros(1))
    assert run_pass(buffers, lambda: add(module, 1), attempt=1) == ["local"]
    buffers.commit(0)
    assert module.local.item() == 0
    run_pass(buffers, lambda: add(module, 2), attempt=2)
    run_pass(buffers, lambda: add(module, 4), attempt=2)
    assert module.local.item() == 0
    buffers.commit(2)
    assert module.local.item() == 2
    assert not module.local.requires_grad
    assert "local" not in module.state_dict()


def test_a_caches_key_goes_back_and_forth_with_it():
    module, buffers = module_with(torch.zeros(2))

    def fill():
        module.local, module.filled = torch.ones(2), True

    run_pass(buffers, fill, attempt=1)
    assert (module.local.tolist(), hasattr(module, "filled")) == ([0, 0], False)
    buffers.commit(1)
    assert (module.local.tolist(), module.filled) == ([1, 1], True)


@pytest.mark.parametrize("first", [None, torch.ones(1)])
def test_a_cache_of_another_shape_is_left_alone(first):
    module, buffers = module_with(first)
    assert run_pass(buffers, lambda: setattr(module, "local", torch.ones(3)), 1) == ["local"]
    assert module.local.shape == (3,)
    assert run_pass(buffers, lambda: setattr(module, "local", torch.ones(3)), 2) == []


@pytest.mark.parametrize(
    "constant", [torch.eye(2).to_sparse(), torch.tensor(torch.nan), torch.ones(1).expand(2, 2)]
)
def test_a_constant_never_counts_as_changed(constant):
    module, buffers = module_with(constant)
    assert run_pass(buffers, lambda: None, attempt=1) == []
    assert module.local is constant


def test_a_view_of_a_parameter_follows_it():
    module = nn.Linear(1, 1)
    module.register_buffer("local", module.weight.detach().t(), persistent=False)
    buffers = LocalBuffers(module, module.state_dict().values())
    assert run_pass(buffers, lambda: module.weight.data.fill_(7), attempt=1) == []
    assert module.weight.item() == 7
