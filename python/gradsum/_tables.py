"""Finds the parameters that travel by rows."""

from typing import TYPE_CHECKING

from torch import nn

from gradsum._embedding import Embedding
from gradsum._model import Model

if TYPE_CHECKING:
    from gradsum._core import RemoteTable


def find_tables(model: Model) -> dict[str, "RemoteTable | None"]:
    """Map each table's name to its RemoteTable, or to None for a weight with sparse gradients."""
    tables: dict[int, RemoteTable | None] = {}
    dense: set[int] = set()
    for module in model.module.modules():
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
    return {name: tables[id(tensor)] for name, tensor, _ in model.state if id(tensor) in ids}
