"""The process-wide random generators of torch, NumPy and `random`."""

import hashlib
import random

import numpy as np
import torch


def hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def seed_cpu(seed: int) -> None:
    """Unlike torch.manual_seed, this leaves alone the GPU's generator, which dropout draws from."""
    seed %= 2**64
    torch.default_generator.manual_seed(seed)
    # NumPy takes 32 bits. Given the low 32 bits, it would repeat torch's stream.
    np.random.seed((seed ^ (seed >> 32)) % 2**32)
    random.seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_cpu(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed % 2**64)
