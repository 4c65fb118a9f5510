"""Train a PyTorch model on any number of devices, with the one-device result."""

import importlib
from typing import TYPE_CHECKING

from gradsum._errors import InputError, TrainingError
from gradsum._output import Mean, Output, Sum
from gradsum._progress import Progress, collected, log, progress, stop
from gradsum._task import Task

__all__ = [
    "Embedding",
    "InputError",
    "Mean",
    "Output",
    "Progress",
    "Result",
    "Sum",
    "Task",
    "TrainingError",
    "__version__",
    "collected",
    "log",
    "progress",
    "stop",
    "train",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from gradsum import lightning as lightning
    from gradsum import transformers as transformers
    from gradsum._embedding import Embedding
    from gradsum._train import Result, train
else:
    # These are imported late, so that Ctrl-C is set up before torch's slow import.
    _MODULE_OF = {"Embedding": "_embedding", "Result": "_train", "train": "_train"}

    def __getattr__(name: str) -> object:
        if name in ("lightning", "transformers"):
            return importlib.import_module(f"gradsum.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'gradsum' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gradsum.{_MODULE_OF[name]}"), name)
