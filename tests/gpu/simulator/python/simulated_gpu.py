"""The module `torch.simgpu`. Importing torch loads it, through the entry point beside this file."""

import os
import sys

import torch


def register():
    torch.ops.load_library(os.environ["GRADSUM_GPU_RUNTIME"])
    torch.utils.rename_privateuse1_backend("simgpu")
    torch._register_device_module("simgpu", sys.modules[__name__])


def device_count():
    return int(os.environ["SIMULATED_GPUS"])


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def _lazy_init():
    pass


def _is_in_bad_fork():
    return False


def current_device():
    return torch.accelerator.current_device_index()


def device(index):
    return torch.accelerator.device_index(getattr(index, "index", index))


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def max_memory_allocated():
    return torch.ops.simgpu.peak_bytes()


def reset_peak_memory_stats():
    torch.ops.simgpu.reset_peak()


def get_rng_state(device=None):
    return torch.ops.simgpu.get_rng_state()


def set_rng_state(state, device=None):
    torch.ops.simgpu.set_rng_state(state)


def manual_seed(seed):
    set_rng_state(torch.Generator().manual_seed(seed).get_state())


manual_seed_all = manual_seed
