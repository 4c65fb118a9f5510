"""A dense tensor's elements as bytes, for any dtype."""

import torch


def bytes_of(flat: torch.Tensor) -> memoryview:
    """`flat` has one dimension and a stride of 1."""
    if flat.numel() == 0:
        return memoryview(bytearray())
    return flat.detach().resolve_conj().resolve_neg().cpu().view(torch.uint8).numpy().data


def from_bytes(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    """The result has one dimension, and shares `data`."""
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
