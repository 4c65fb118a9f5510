"""Train a PyTorch model on any number of devices, with the one-device result."""

from gradsum._errors import InputError
from gradsum._output import Mean, Output, Sum
from gradsum._task import Task

__all__ = ["InputError", "Mean", "Output", "Sum", "Task", "__version__"]
__version__ = "0.1.0"
