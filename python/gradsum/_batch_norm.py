"""Clears the way for the C++ hook that gives BatchNorm the whole batch's statistics."""

import contextlib
import traceback
from collections.abc import Sequence

import torch
from torch._guards import TracingContext

_FUNCTIONAL = vars(torch.nn.functional)
# F.batch_norm calls this check whenever it is to use the batch's statistics.
_VERIFY_BATCH_SIZE = _FUNCTIONAL["_verify_batch_size"]


class BatchNormSync:
    def __init__(self) -> None:
        self._enabled = False
        self.is_compiled = False
        # While probing, compiled code runs eagerly.
        self.probing = False
        self._eager = contextlib.ExitStack()
        _FUNCTIONAL["_verify_batch_size"] = self._on_call

    def enable(self, enabled: bool) -> None:
        self._enabled = enabled
        self._eager.close()
        # Compiled code has its own BatchNorm, which the hook never sees.
        if enabled and self.is_compiled:
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))

    def close(self) -> None:
        self.enable(False)
        _FUNCTIONAL["_verify_batch_size"] = _VERIFY_BATCH_SIZE

    def _on_call(self, size: Sequence[int]) -> None:
        is_traced = torch.compiler.is_compiling() or TracingContext.try_get() is not None
        if is_traced or (self.probing and _is_under_torch_compile()):
            self.is_compiled = True
        # torch's check refuses one value per channel before the dispatcher sees the call.
        if not self._enabled:
            _VERIFY_BATCH_SIZE(size)


def _is_under_torch_compile() -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))
