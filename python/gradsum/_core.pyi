import torch

def main(arguments: list[str], command: list[str], /) -> int:
    """Run a gradsum command line. `command` starts another copy of this program."""

class RemoteTable:
    """See worker/task/remote_table.h."""

    def __init__(self, rows: int, width: int, padding_row: int | None, std: float, /) -> None: ...
    def look_up(self, ids: torch.Tensor, stand_in: torch.Tensor, /) -> torch.Tensor: ...
    def load(self, weights: torch.Tensor, /) -> None: ...
