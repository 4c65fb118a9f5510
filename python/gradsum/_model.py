"""A task's model: its state, its tables, its modes and its buffers."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy

from gradsum import _core
from gradsum._embedding import Embedding
from gradsum._errors import InputError, type_name

_DROPOUT_CLASS = re.compile("Drop|StochasticDepth|RReLU")

_EXTRA_STATE = "_extra_state"

# The name, the tensor, and whether it is a buffer.
Entry = tuple[str, torch.Tensor, bool]


class Model:
    def __init__(self, module: object, device: torch.device) -> None:
        self.device = device
        self.module = _checked(module).to(device)
        self.state = _state_of(self.module, device)
        if device.type != "cpu":
            # torch's annotation leaves out that the hook may return a replacement.
            register_module_buffer_registration_hook(_kept_on_device)  # type: ignore[arg-type]
        modules = dict(self.module.named_modules())
        self._modes = dict.fromkeys(_left_in_eval(self.module), False)
        self._modules = {_own_name(name): each for name, each in modules.items()}
        self._evaluating = False
        self._extra_state = [
            (name, module, tensor, module.get_extra_state().device)
            for name, tensor, _ in self.state
            for prefix, module in modules.items()
            if name.endswith(_EXTRA_STATE)
            if name == _own_name(f"{prefix}.{_EXTRA_STATE}".lstrip("."))
        ]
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

    def find_tables(self) -> dict[str, _core.RemoteTable | None]:
        """Map each table's name to its RemoteTable, or to None if it only has sparse gradients."""
        tables: dict[int, _core.RemoteTable | None] = {}
        dense: set[int] = set()
        for module in self.module.modules():
            if isinstance(module, Embedding):
                tables[id(module._stand_in())] = module._table
                continue
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            for name, parameter in module.named_parameters(recurse=False):
                if is_sparse and name == "weight":
                    tables[id(parameter)] = None
                else:
                    dense.add(id(parameter))
        ids = tables.keys() - dense
        return {name: tables[id(tensor)] for name, tensor, _ in self.state if id(tensor) in ids}

    def set_mode(self, mode: str) -> set[str]:
        """Return the names of the attributes that gradsum sets, not the model's own train()."""
        rates = {name for _, name, _ in self._zeroed_rates}
        while self._zeroed_rates:
            setattr(*self._zeroed_rates.pop())
        self._evaluating = mode == "eval"
        if self._evaluating:
            self.module.eval()
        else:
            self.module.train()
            for module, training in self._modes.items():
                module.training = training
        if mode == "train_without_dropout":
            self._switch_off_dropout()
        return {"training", *rates, *(name for _, name, _ in self._zeroed_rates)}

    def keep_mode(self, module: nn.Module) -> None:
        """Give `module` the mode that it now has whenever the model trains."""
        self._modes[module] = module.training
        module.training &= not self._evaluating

    @contextlib.contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """Makes a change to a submodule's mode last, but not eval() on the whole model."""
        modules = self._modules.values()
        before = [module.training for module in modules]
        yield
        if before == [module.training for module in modules]:
            return
        if not self.module.training:
            self.set_mode("train")
            return
        for module, training in zip(modules, before, strict=True):
            if module.training != training:
                self.keep_mode(module)

    def kept_modes(self) -> dict[str, bool]:
        return {name: self._modes[m] for name, m in self._modules.items() if m in self._modes}

    def load_modes(self, modes: dict[str, bool]) -> None:
        if modes == self.kept_modes():
            return
        self._modes = {m: modes[name] for name, m in self._modules.items() if name in modes}
        if not self._evaluating:
            self.set_mode("train")

    def load_extra_state(self) -> None:
        for _, module, tensor, device in self._extra_state:
            module.set_extra_state(tensor.to(device, copy=True))

    def settle_extra_state(self, method: str = "the step") -> None:
        for name, module, tensor, _ in self._extra_state:
            value = module.get_extra_state()
            _check_replacement(method, name, tensor, value)
            if not torch.equal(value := value.to(tensor), tensor):
                tensor.copy_(value.detach())

    def settle_buffers(self, method: str = "the step") -> None:
        """Move the value of each buffer that forward replaced into the tensor in `state`."""
        for path, owner, name, parameter in self._parameters:
            if name not in owner._parameters or owner._parameters[name] is not parameter:
                owner._parameters[name] = parameter
                raise InputError(
                    f'{method} replaced the parameter "{_own_name(path)}", so it would no longer '
                    "be trained or saved.\nFix: change it in place, or compute the new value under "
                    "another name. If it is not meant to be trained, as with a moving-average "
                    "codebook, make it a buffer"
                )
        replaced = []
        for path, owner, name, buffer in self._buffers:
            value = getattr(owner, name, None)
            if value is not buffer:
                setattr(owner, name, buffer)
                _check_replacement(method, path, buffer, value)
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


def _kept_on_device(
    module: nn.Module, name: str, value: torch.Tensor | None
) -> torch.Tensor | None:
    """Move a buffer that forward rebuilds on the CPU back to the device that gradsum chose."""
    old = module._buffers.get(name)
    if old is None or value is None or old.is_cpu or old.is_meta or not value.is_cpu:
        return value
    return value.to(old.device)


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


def _state_of(model: nn.Module, device: torch.device) -> list[Entry]:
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
    for name in state:
        if name.endswith(_EXTRA_STATE):
            state[name] = state[name].detach().to(device, copy=True)
    return [(_own_name(name), t, id(t) not in parameters) for name, t in state.items()]


def _own_name(name: str) -> str:
    """Without the prefixes that torch.compile's wrappers add."""
    if name.encode(errors="replace").decode() != name:
        raise InputError(f"the model has the name {name!a}, which is not valid Unicode")
    return name.replace("_orig_mod.", "")


def _left_in_eval(module: nn.Module, path: str = "") -> list[nn.Module]:
    """The submodules that are to stay in eval mode in training.

    Eval mode on the whole model, or on a trained module with new parts, only comes from loading.
    """
    if module.training:
        children = module.named_children()
        return [m for name, child in children for m in _left_in_eval(child, f"{path}.{name}")]
    trains = any(parameter.requires_grad for parameter in module.parameters())
    if not path or path == "._orig_mod" or (trains and any(m.training for m in module.modules())):
        return []
    if trains and hasattr(module, "from_pretrained"):
        raise InputError(
            f'the model\'s "{_own_name(path[1:])}" has parameters to train but is in eval mode, as '
            "from_pretrained leaves it, so its dropout and gradient checkpointing would be off.\n"
            "Fix: return model.train() from model(). To keep it in eval mode, also call eval() on "
            "it in step"
        )
    return [m for m in module.modules() if not m.training]


def _check_replacement(method: str, name: str, buffer: torch.Tensor, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        new = type_name(value)
    elif value.shape != buffer.shape or not torch.can_cast(value.dtype, buffer.dtype):
        new = f"{list(value.shape)} {value.dtype}"
    else:
        return
    raise InputError(
        f'{method} replaced the buffer "{_own_name(name)}", {list(buffer.shape)} {buffer.dtype}, '
        f"with {new}.\n"
        "Fix: keep its shape and dtype, or register it with persistent=False"
    )
