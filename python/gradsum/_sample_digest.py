"""A digest by which two readers of a stream see whether they have the same samples."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gradsum._sample_fields import sample_fields

_MOST_VALUES_OF_A_FIELD = 256
_ROUNDING = 1e-5


class Digest(NamedTuple):
    """As FieldDigest in model.proto. Two kinds of processor may round floats differently."""

    checksum: str
    projection: float
    norm: float

    def matches(self, other: "Digest") -> bool:
        distance = max(abs(self.projection - other.projection), abs(self.norm - other.norm))
        return self.checksum == other.checksum and distance <= _ROUNDING * self.norm


def digest_of(samples: Iterable[Any]) -> Digest:
    exact = hashlib.blake2b(digest_size=8)
    floats = [np.zeros(0)]
    for sample in samples:
        for name, tensor in sample_fields(sample):
            exact.update(f"{name}{tuple(tensor.shape)}".encode())
            some = tensor.reshape(-1)[:: tensor.numel() // _MOST_VALUES_OF_A_FIELD + 1].cpu()
            if some.is_floating_point():
                floats.append(some.double().numpy())
            else:
                exact.update(some.numpy().tobytes())
    values = np.nan_to_num(np.arcsinh(np.concatenate(floats)), nan=1, posinf=2, neginf=3)
    # Weights with no pattern that a shift or a swap of values would keep.
    weights = np.sin(np.square(np.arange(len(values)) + 0.5))
    return Digest(exact.hexdigest(), float(values @ weights), float(np.linalg.norm(values)))
