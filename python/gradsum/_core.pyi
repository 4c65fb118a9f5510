from typing import Any

import torch

COLLECTED_PREFIX: str

def main(arguments: list[str], command: list[str], /) -> int:
    """Run a gradsum command line. `command` starts another copy of this program."""

class RemoteTable:
    """See worker/task/remote_table.h."""

    def __init__(self, rows: int, width: int, padding_row: int | None, std: float, /) -> None: ...
    def look_up(self, ids: torch.Tensor, stand_in: torch.Tensor, /) -> torch.Tensor: ...
    def load(self, weights: torch.Tensor, /) -> None: ...

class WatchedTensor:
    """See worker/task/watched_tensor.h."""

    def __init__(self, tensor: torch.Tensor, /) -> None: ...
    def was_written(self) -> bool: ...
    def changed(self) -> bool: ...
    def suspect(self) -> None: ...
    def undo(self) -> None: ...

def have_values(dicts: list[dict[str, Any]], values: list[Any], /) -> bool:
    """Whether the dicts' values, laid end to end, are these very objects."""

def is_noting_mean_losses() -> bool:
    """See worker/model/mean_losses.h."""

def derives_from_mean_loss(tensor: torch.Tensor, /) -> bool:
    """See worker/model/slopes.h."""
