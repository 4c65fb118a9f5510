"""A task's model: its state, its modes and its buffers."""

import re
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from gradsum._errors import InputError, type_name
from gradsum._local_buffers import LocalBuffers

_DROPOUT_CLASS = re.compile("Drop|StochasticDepth|RReLU")

# The name, the tensor, and whether it is a buffer.
Entry = tuple[str, torch.Tensor, bool]


class Model:
    def __init__(self, module: object, device: torch.device) -> None:
        self.module = _checked(module).to(device)
        self.state = _state_of(self.module)
        self.local_buffers = LocalBuffers(self.module, (tensor for _, tensor, _ in self.state))
        modules = dict(self.module.named_modules())
        any_trains = any(module.training for module in modules.values())
        in_eval = [name for name, m in modules.items() if name and any_trains and not m.training]
        self._left_in_eval = [modules[name] for name in in_eval]
        self.warnings: list[str] = []
        if in_eval and not self.module.training:
            self.warnings.append(
                "model() returned a model in eval mode with some parts in train mode, as after "
                f'from_pretrained and a new head. The others, such as "{in_eval[0]}", stay in eval '
                "mode; for their dropout and BatchNorm to train, return model.train()"
            )
        self._zeroed_rates: list[tuple[nn.Module, str, float]] = []
        in_state = {id(tensor) for _, tensor, _ in self.state}
        self._parameters = [
            (f"{prefix}.{name}".lstrip("."), owner, name, parameter)
            for prefix, owner in modules.items()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            if id(parameter) in in_state
        ]
        self._buffers = [
            (f"{prefix}.{name}".lstrip("."), owner, name, buffer)
            for prefix, owner in modules.items()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) in in_state
        ]

    def set_mode(self, mode: str) -> None:
        while self._zeroed_rates:
            setattr(*self._zeroed_rates.pop())
        if mode == "eval":
            self.module.eval()
            return
        self.module.train()
        for module in self._left_in_eval:
            module.training = False
        if mode == "train_without_dropout":
            self._switch_off_dropout()

    def settle_buffers(self) -> None:
        """Move the value of each buffer that forward replaced into the tensor in `state`."""
        for path, owner, name, parameter in self._parameters:
            if name not in owner._parameters or owner._parameters[name] is not parameter:
                raise InputError(
                    f'forward replaced the parameter "{path}", so it would no longer be trained or '
                    "saved; compute the new value under another name, or make it a buffer"
                )
        self.local_buffers.undo()
        replaced = []
        for path, owner, name, buffer in self._buffers:
            value = getattr(owner, name, None)
            if value is not buffer:
                setattr(owner, name, buffer)
                _check_replacement(path, buffer, value)
                assert value is not None
                # A clone, because the new value may be another buffer that is about to change.
                replaced.append((buffer, value.detach().clone()))
        for buffer, value in replaced:
            buffer.detach().copy_(value)

    def _switch_off_dropout(self) -> None:
        for module in self.module.modules():
            is_leaf = next(module.children(), None) is None
            if is_leaf and any(_DROPOUT_CLASS.search(c.__name__) for c in type(module).__mro__):
                module.training = False
                continue
            # Attention and recurrent layers keep a rate instead, and must stay in train mode.
            for name, rate in list(vars(module).items()):
                if "drop" in name and isinstance(rate, float) and 0 < rate < 1:
                    self._zeroed_rates.append((module, name, rate))
                    setattr(module, name, 0.0)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"the task's model() returned {type_name(model)}, not a torch.nn.Module")
    for name, module in model.named_modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            where = f'the model\'s "{name}"' if name else "the model"
            raise InputError(
                f"{where} is wrapped in {type(module).__name__}; "
                "remove the wrapper, as gradsum spreads the batch over the devices itself"
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if is_lazy(tensor):
            raise InputError(
                f'"{name}" belongs to a lazy module and has no shape yet; '
                "call the model once on an example input before model() returns it"
            )
    return model


def _state_of(model: nn.Module) -> list[Entry]:
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f'the model\'s state_dict has {type_name(value)} at "{name}", but gradsum keeps '
                "only tensors; store it with register_buffer, or leave it out"
            )
    in_state = {id(tensor) for tensor in state.values()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in in_state:
            raise InputError(
                f'the trainable parameter "{name}" is missing from the model\'s '
                "state_dict(keep_vars=True), so it could not be trained; include it, or freeze it"
            )
    parameters = {id(parameter) for parameter in model.parameters()}
    return [(name, tensor, id(tensor) not in parameters) for name, tensor in state.items()]


def _check_replacement(name: str, buffer: torch.Tensor, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        new = type_name(value)
    elif value.shape != buffer.shape or not torch.can_cast(value.dtype, buffer.dtype):
        new = f"{list(value.shape)} {value.dtype}"
    else:
        return
    raise InputError(
        f'forward replaced the buffer "{name}", {list(buffer.shape)} {buffer.dtype}, with {new}; '
        "keep its shape and dtype, or register it with persistent=False"
    )
