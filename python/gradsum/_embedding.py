"""An embedding whose table lives only on the shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gradsum._errors import InputError
from gradsum._torch_match import require_matching_torch


class Embedding(nn.Module):
    """As `nn.Embedding(sparse=True)`, but a worker holds only the rows that it looks up.

    Rows start normally distributed with `std`. In weight files the table is `weight`, so a trained
    one loads into an `nn.Embedding`. Outside a job it has its starting or loaded rows.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 1.0,
    ) -> None:
        super().__init__()
        require_matching_torch()
        from gradsum import _core

        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self._table = _core.RemoteTable(num_embeddings, embedding_dim, padding_idx, std)
        # An empty stand-in, through which the table has a name, follows `.to()` and can be frozen.
        self._parameters["weight"] = nn.Parameter(torch.empty(0))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._table.look_up(ids, self._stand_in())

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "a gradsum.Embedding's weight is on the shards. Call the module for some rows, "
                "pass std= to scale their starting values, or use nn.Embedding(sparse=True)"
            )
        return super().__getattr__(name)

    def _stand_in(self) -> torch.Tensor:
        stand_in = self._parameters.get("weight")
        if stand_in is None or stand_in.numel() > 0:
            raise InputError(
                "a gradsum.Embedding's weight can't be replaced or tied; to start it from given "
                "values, use load_state_dict or the job's init"
            )
        return stand_in

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        stand_in = self._stand_in() if keep_vars else self._stand_in().detach()
        vars(stand_in)["_gradsum_table"] = self._table
        destination[prefix + "weight"] = stand_in

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        *_others: object,
    ) -> None:
        weight = state_dict.get(prefix + "weight")
        stands_for = getattr(weight, "_gradsum_table", None)
        if weight is None:
            missing_keys.append(prefix + "weight")
        elif stands_for is None:
            self._table.load(weight)
        elif stands_for is not self._table:
            raise InputError(
                f'"{prefix}weight" comes from another gradsum.Embedding, whose rows are not in its '
                "state_dict; use copy.deepcopy for one that starts the same"
            )
