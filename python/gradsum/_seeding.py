"""Finds samples that depend on a random generator which gradsum doesn't seed."""

from gradsum._errors import InputError
from gradsum._loaders import Loaders
from gradsum._pipe import encode
from gradsum._samples import Request, Samples, hash64
from gradsum._task_loading import TaskSpec


def check_dataset_seeding(samples: Samples, spec: TaskSpec, request: Request) -> None:
    """A generator that the system seeds is allowed, since each process then has other draws."""
    try:
        if _digest(samples, request) == _digest(samples, request):
            return
        fresh = [Loaders(spec, 1), Loaders(spec, 1)]
        try:
            if _digest(fresh[0], request) != _digest(fresh[1], request):
                return
        finally:
            for loaders in fresh:
                loaders.close()
    except Exception:
        return  # training reports a sample that can't be loaded, and needn't pickle any
    raise InputError(
        "the dataset gives other samples when it is read again with the same seeds, and every "
        "process gets the same series of them. So it has a seeded random generator of its own, or "
        "changes its samples in place.\nFix: draw from the global generators of torch, NumPy or "
        "random, which gradsum seeds for each sample. Or seed your generator from them in "
        "__getitem__, as in np.random.default_rng(random.getrandbits(64))"
    )


def _digest(source: Samples | Loaders, request: Request) -> int:
    return hash64(bytes(encode(source.fetch(request))))
