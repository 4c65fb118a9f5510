"""Notes the calls that a step makes of torchmetrics objects, and repeats them on the whole batch.

A call in the step leaves its object as it was, since a step may be tried several times.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gradsum._core import COLLECTED_PREFIX
from gradsum._errors import InputError
from gradsum._metric_states import (
    State,
    add_state,
    adds_up,
    changes_undone,
    is_torchmetrics_own,
    size_in_bytes,
    sum_of_sums,
)
from gradsum._output import Sum
from gradsum._pieces import Joiner, Piece, PieceMaker, ShapeMismatchError, moved

# The metric's name, the method, and the piece of its arguments or else the state that they gave.
SentCall = tuple[str, str, Piece | None, State | None]

_METHODS = ("update", "forward", "compute", "reset")
# These only pass an update on, so the inner metric may send its state in place of the arguments.
_PASS_UPDATES_ON = ("ClasswiseWrapper", "CompositionalMetric", "MultitaskWrapper")
# Up to this size for a batch, arguments are sent. They are exact even where a metric looks at all
# of its input, as in deciding whether it is logits.
_MOST_ARGUMENT_BYTES = 4 << 20


@dataclass
class _Call:
    name: str
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    state: State | None = None
    result: Any = None
    # The result is to be replaced by the whole batch's.
    is_referred_to: bool = False


class CallRecorder:
    """For one call of the step."""

    def __init__(self, metrics: Mapping[str, Any], part_of_batch: float | None) -> None:
        """`part_of_batch` is None in evaluation, where a call gets a whole batch."""
        self._metrics, self._part = metrics, part_of_batch
        self._calls: dict[str, _Call] = {}
        self._is_inside = False

    def __bool__(self) -> bool:
        return bool(self._calls)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        own = []
        for name, metric in self._metrics.items():
            attributes = vars(metric)
            own.append((attributes, {m: attributes[m] for m in _METHODS if m in attributes}))
            for method in _METHODS:
                original = getattr(metric, method)
                attributes[method] = functools.partial(self._intercept, name, method, original)
        try:
            yield
        finally:
            for attributes, methods in own:
                for method in _METHODS:
                    del attributes[method]
                attributes.update(methods)

    def source_of(self, value: object) -> tuple[str, str, Any] | None:
        """The call that returned this very tensor, its metric, and its key if in a dict."""
        if not isinstance(value, torch.Tensor):
            return None
        for label, call in reversed(self._calls.items()):
            results = call.result if isinstance(call.result, dict) else {None: call.result}
            for key, result in results.items():
                if result is value:
                    call.is_referred_to = True
                    return label, call.name, key
        return None

    def find_result(self, value: object) -> Piece | None:
        source = self.source_of(value)
        # In evaluation, forward has seen its whole batch.
        if source is None or (self._part is None and self._calls[source[0]].method == "forward"):
            return None
        return "result", (source[0], source[2])

    def take(self, maker: PieceMaker) -> dict[str, SentCall]:
        """Call it after the step's other values have been made into pieces."""
        sent: dict[str, SentCall] = {}
        for label, call in self._calls.items():
            metric, arguments = self._metrics[call.name], None
            if call.state is None:
                arguments = maker.make_arguments(*call.arguments, label)
            elif not is_torchmetrics_own(metric):
                maker.lengths[COLLECTED_PREFIX + label] = Sum(sum_of_sums(metric, call.state))
            is_update = call.method == "forward" and self._part is None
            sent[label] = call.name, "update" if is_update else call.method, arguments, call.state
        for label, call in self._calls.items():
            if call.method == "compute" and not call.is_referred_to:
                self._check_unused_result(label, call)
                del sent[label]
        return sent

    def _check_unused_result(self, label: str, call: _Call) -> None:
        """In training, the check of the split finds a value that is made of this result."""
        own = {key: each.method for key, each in self._calls.items() if each.name == call.name}
        earlier = list(own.values())[: list(own).index(label)]
        if self._part is None and earlier and "reset" not in own.values():
            raise InputError(
                f'the step calls compute on "{call.name}" in evaluation, but a device sees only '
                "some of the batches.\nFix: log the metric object itself, or call compute when "
                "evaluation has ended"
            )

    def _intercept(
        self, name: str, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        metric = self._metrics[name]
        if self._is_inside or (method == "update" and type(metric).__name__ in _PASS_UPDATES_ON):
            return original(*args, **kwargs)
        call = _Call(name, method, moved((args, kwargs), metric.device))
        self._is_inside = True
        try:
            if method == "compute":
                call.result = self._compute(name, metric)
            elif method != "reset":
                self._update(metric, call, original)
        finally:
            self._is_inside = False
        earlier = sum((each.name, each.method) == (name, method) for each in self._calls.values())
        self._calls[f"{name}.{method}" + (f" (call {earlier + 1})" if earlier else "")] = call
        return call.result

    def _update(self, metric: Any, call: _Call, original: Callable[..., Any]) -> None:
        most = int(_MOST_ARGUMENT_BYTES * (self._part or 1))
        if self._part is None and is_torchmetrics_own(metric):
            # The update has seen a whole batch, so whichever is smaller will do.
            most = size_in_bytes(metric._defaults)
        sends_state = size_in_bytes(call.arguments) > most and adds_up(metric)
        if sends_state or call.method == "forward":
            args, kwargs = call.arguments
            with changes_undone(metric, afresh=True):
                call.result = original(*args, **kwargs)
                call.state = metric.metric_state if sends_state else None
        if not sends_state:
            # The step may go on to write to them.
            call.arguments = tree_map_only(torch.Tensor, _copy_of, call.arguments)

    def _compute(self, name: str, metric: Any) -> Any:
        with changes_undone(metric, afresh=False):
            for call in self._calls.values():
                if call.name == name and call.method == "reset":
                    metric.reset()
                elif call.name == name and call.method != "compute":
                    updates = [] if call.state else [call.arguments]
                    _feed(metric, updates, [call.state] if call.state else [])
            return metric.compute()


def repeat_calls(
    metrics: Mapping[str, Any], shares: Sequence[Mapping[str, SentCall]], joiner: Joiner
) -> None:
    """Make each call once for the whole batch, and leave its result in the joiner."""
    for label in dict.fromkeys(label for share in shares for label in share):
        calls = [share[label] for share in shares if label in share]
        name, method, *_ = calls[0]
        metric = metrics[name]
        updates = _joined_arguments([call[2] for call in calls if call[2]], label, joiner)
        states = [call[3] for call in calls if call[3] is not None]
        if len(updates) == 1 and not states:
            args, kwargs = moved(updates[0], metric.device)
            joiner.results[label] = getattr(metric, method)(*args, **kwargs)
            continue
        if method == "forward":
            with changes_undone(metric, afresh=True):
                _feed(metric, updates, states)
                joiner.results[label] = metric.compute()
            metric._forward_cache = joiner.results[label]
        _feed(metric, updates, states)


def _joined_arguments(pieces: list[Piece], label: str, joiner: Joiner) -> list[Any]:
    try:
        return [joiner.join(pieces, label)] if pieces else []
    except ShapeMismatchError:
        return [joiner.join([piece], label) for piece in pieces]


def _feed(metric: Any, updates: list[Any], states: list[State]) -> None:
    for args, kwargs in moved(updates, metric.device):
        metric.update(*args, **kwargs)
    for state in states:
        add_state(metric, state)


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A single number stays itself, so that gradsum still knows which mean loss it is."""
    return tensor.detach().clone() if tensor.dim() > 0 else tensor
