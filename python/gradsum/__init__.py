"""Train a PyTorch model on any number of devices, with the one-device result."""

from typing import TYPE_CHECKING

from gradsum._errors import InputError
from gradsum._output import Mean, Output, Sum
from gradsum._progress import Progress, progress, stop
from gradsum._task import Task

__all__ = [
    "Embedding",
    "InputError",
    "Mean",
    "Output",
    "Progress",
    "Sum",
    "Task",
    "__version__",
    "progress",
    "stop",
]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from gradsum._embedding import Embedding
else:

    def __getattr__(name: str) -> object:
        if name != "Embedding":
            raise AttributeError(f"module 'gradsum' has no attribute {name!r}")
        # Imported late, so that Ctrl-C is set up before torch's slow import.
        from gradsum._embedding import Embedding

        return Embedding
