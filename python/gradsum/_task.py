"""The class that users derive from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex

from gradsum._errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from gradsum._output import Output


class Task(ABC):
    """A model, its data and its losses, written as for one device.

    Each device has its own process and its own Task, and so has each loader process, which calls
    only `dataset`. The job's `args` are the constructor's keyword arguments.
    """

    ragged: Collection[str | int] = ()
    """Fields that the default `collate` keeps as a list with one entry for each sample: dict keys
    or namedtuple fields at any depth, or positions in a sample that is a tuple."""

    checkpointed: Collection[str] = ()
    """The names of the attributes that go into checkpoints and to workers that join: objects with
    state_dict and load_state_dict, or numbers, strings, tensors and containers of them."""

    folder: Path = Path()
    """The job file's folder, or the worker's --root. It is set before __init__ runs."""

    def __init__(self) -> None:  # noqa: B027 (optional)
        """Override this to take the job's `args`."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build the model. Submodules that are put in eval mode here stay so in training."""

    def after_model(self, model: Any) -> None:  # noqa: B027 (optional)
        """Finish what `model` has returned, before gradsum looks at it. For base classes."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """Return the "train" or "eval" samples, or None.

        They are anything with len and index, or an IterableDataset.
        """

    @abstractmethod
    def step(self, model: Any, batch: Any) -> Output | Tensor:
        """Run forward on a part of the batch. A bare tensor is the only loss."""

    def batch_loss(self, model: Any, gathered: dict[str, Any]) -> Output | Tensor | None:
        """Compute losses from what step has gathered, for the whole batch, as on one device."""
        raise NotImplementedError

    def sample_order(self, dataset: Any, epochs_done: int) -> Iterable[SupportsIndex]:
        """Give an epoch's indices in place of the job's shuffle, as a Sampler does."""
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch as PyTorch does, but for `ragged` fields and samples that are None."""
        # Imported late, so that Ctrl-C is set up before torch's slow import.
        from gradsum._collate import collate

        return collate(samples, self.ragged)

    def reference_loss(self, model: Any, batch: Any) -> Tensor | None:
        """Compute the loss as written for one device. The check compares it with step's."""
        return None

    def counts(self, batch: Any) -> Mapping[str, SupportsFloat] | None:
        """Give the losses' counts from the labels, so that their exchange overlaps forward.

        The batch is still on the CPU.
        """
        return None

    def evaluate(self, predictions: list[Any]) -> Mapping[str, SupportsFloat]:
        """Compute metrics from each evaluation sample's prediction, in dataset order."""
        return {}

    def lr_factor(self, step: int) -> float:
        """Multiply the job's learning rate, as a pure function of the number of earlier steps."""
        return 1.0

    def configure_optimizers(self, model: Any) -> Optimizer | Sequence[Optimizer] | None:
        """Make the optimizers, in place of the job file's. The model is on its device."""
        return None

    def before_update(self, model: Any) -> None:  # noqa: B027 (optional)
        """See or change the whole batch's gradient, before clipping. Every device runs this."""

    def after_update(self, model: Any) -> None:  # noqa: B027 (optional)
        """Step a scheduler, or average or clamp weights. Every device runs this."""

    def after_evaluation(self, model: Any, results: dict[str, Any]) -> None:  # noqa: B027
        """React to an evaluation's record, as in metrics.jsonl. Every device runs this."""

    def save(self, model: Any, folder: Path) -> None:
        """Write the trained model in your own format, for `gradsum export --with-task`."""
        raise InputError(
            f"{type(self).__name__} has no save(model, folder). Define it, or export to a file, "
            "without --with-task"
        )
