"""A task's optimizers and hooks as the C++ step loop sees them.

worker/task/task_update.h has the contracts.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gradsum._attributes import Attributes
from gradsum._collector import Collector
from gradsum._dataset_guard import DatasetGuard
from gradsum._errors import InputError
from gradsum._holders import find_holders
from gradsum._model import Model
from gradsum._optimizers import Optimizers, is_scheduler
from gradsum._progress import current, offering, parse_record
from gradsum._state_checks import has_state_dict
from gradsum._task import Task
from gradsum._task_members import is_called, overrides
from gradsum._task_state import TaskState

_METHODS = ("configure_optimizers", "before_update", "after_update", "after_evaluation")


class Update:
    def __init__(
        self,
        task: Task,
        model: Model,
        datasets: list[Any],
        attributes: Attributes,
        guard: DatasetGuard,
        collector: Collector,
    ) -> None:
        self._collector = collector
        self._collected: list[dict[str, Any]] | None = None
        self._task, self._model, self._guard = task, model, guard
        self._datasets, self._attributes = datasets, attributes
        self._members = [name for name in _METHODS if overrides(task, name)]
        self._optimizers = Optimizers(None, ())
        # None if the task has nothing that could keep state.
        self._state: TaskState | None = None

    def configure(self) -> tuple[bool, bool, str]:
        """Return the fields of TaskUpdate::Traits."""
        if self._task.checkpointed:
            self._members.append("checkpointed")
        if self._collector.needs_hooks():
            self._members.append("a torchmetrics object")
        if not self._members:
            return False, False, ""
        holders = find_holders(self._model.module, self._task, self._datasets)
        # The values are kept until the end, so that no new object takes an old one's id.
        older = {id(v): v for h in holders for v in (h.owner, *h.attributes.values())}
        self._collector.close()
        with self._calling("configure_optimizers"):
            returned = self._task.configure_optimizers(self._model.module)
        self._settle("configure_optimizers")
        self._optimizers = Optimizers(returned, (tensor for _, tensor, _ in self._model.state))
        self._check_lr_factor()
        self._state = TaskState(
            self._task,
            self._model,
            self._datasets,
            self._optimizers,
            older,
            self._attributes.is_ignored,
        )
        self._watch(self._state)
        self._guard.start()
        return bool(self._optimizers.all), "before_update" in self._members, self._members[0]

    def around_step(self) -> contextlib.AbstractContextManager[None]:
        return self._optimizers.left_alone() if self._state else contextlib.nullcontext()

    def learning_rate(self) -> float:
        return self._optimizers.learning_rate()

    def receive(self, collected: list[bytes], numbers: dict[str, float]) -> None:
        with _noting("while the step's metric objects were updated"):
            self._collected = self._collector.receive(collected, numbers)

    def before_update(self) -> None:
        self._run_hook("before_update")

    def step_optimizers(self) -> None:
        self._optimizers.step()

    def after_update(self) -> None:
        self._run_hook("after_update")
        self._guard.check_samples("after_update")

    def after_evaluation(self, record: str) -> None:
        self._collected = None
        self._run_hook("after_evaluation", parse_record(record))
        self._guard.check_samples("after_evaluation")

    def take_stop_request(self) -> bool:
        wanted, current.wants_stop = current.wants_stop, False
        return wanted

    def take_logged(self) -> dict[str, float]:
        logged, current.logged, self._collected = current.logged, {}, None
        return logged

    def common_state(self) -> tuple[list[torch.Tensor], float]:
        if self._state is None:
            return [], 0
        values = [vars(self._task).get(name) for name in self._state.names]
        states = [v.state_dict() if has_state_dict(v) else v for v in tree_leaves(values)]
        tensors = [leaf for leaf in tree_leaves(states) if isinstance(leaf, torch.Tensor)]
        in_eval = sorted(name for name, trains in self._model.kept_modes().items() if not trains)
        dense = [t for t in tensors if t.layout == torch.strided and not t.is_quantized]
        return dense, zlib.crc32(repr(in_eval).encode())

    def save(self) -> tuple[str, list[torch.Tensor]]:
        if self._state is None:
            return "", []
        with _noting("while the task's state was saved"):
            return self._state.save()

    def load(self, tree: str, tensors: list[torch.Tensor]) -> None:
        if self._state is None or not tree:
            return
        with _noting("while the task's state was loaded"):
            self._state.load(tree, tensors)
        self._attributes.accept_writes(everywhere=True)

    def _run_hook(self, name: str, *arguments: object) -> None:
        if name not in self._members:
            return
        current.in_hook = True
        try:
            with self._calling(name), self._guard.watching(name), offering(self._collected):
                getattr(self._task, name)(self._model.module, *arguments)
        finally:
            current.in_hook = False
        self._settle(name)

    @contextlib.contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        with _noting(f"in the task's {name}"), self._model.keeping_modes():
            yield

    def _settle(self, name: str) -> None:
        if self._attributes.any_replaced_in_model():
            self._model.settle_buffers(name)
        self._model.settle_extra_state(name)
        self._attributes.accept_writes()

    def _watch(self, state: TaskState) -> None:
        """Have the step's watcher cover what configure_optimizers made, apart from optimizers."""
        owners = [owner.value for owner in state.known.owners if owner.value is not self._task]
        schedulers = list(filter(is_scheduler, owners))
        optimizers = [each for each in owners if isinstance(each, torch.optim.Optimizer)]
        self._optimizers.guard(schedulers)
        unwatched = [*self._datasets, *self._optimizers.all, *optimizers, *schedulers]
        holders = find_holders(self._model.module, self._task, unwatched)
        self._attributes.watch(holders, state.names)
        self._collector.find_metric_objects(holders)

    def _check_lr_factor(self) -> None:
        is_unused = overrides(self._task, "lr_factor") and not self._model.find_tables()
        if self._optimizers.all and is_unused and not is_called("lr_factor", type(self._task)):
            raise InputError(
                "the task's lr_factor scales only the job file's optimizer, but the task has its "
                "own.\nFix: give it to a scheduler, as in LambdaLR(optimizer, self.lr_factor)"
            )


@contextlib.contextmanager
def _noting(note: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.add_note(note)
        raise
