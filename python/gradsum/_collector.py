"""Brings what the calls of the step collect, and what they give to metric objects, to the task.

In training these values reach every device with the commit, for the hooks. In evaluation they
travel with a batch's first prediction, for `evaluate`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from gradsum._errors import InputError
from gradsum._holders import Holder
from gradsum._metric_calls import CallRecorder, SentCall, repeat_calls
from gradsum._metric_objects import MetricObjects
from gradsum._metric_states import is_collection, is_metric
from gradsum._output import Output
from gradsum._pieces import Joiner, Piece, PieceMaker
from gradsum._plain_bytes import PLAIN_DATA, decode, encode
from gradsum._progress import current, offering
from gradsum._terms import named, named_numbers
from gradsum._tree import NotPlainError

# The coordinator sends a batch's values to every worker, in one message with the state's changes.
_MOST_BYTES_A_BATCH = 64 << 20
_FIRST_OF_BATCH = "gradsum: a prediction, and what its batch collected"

# A metric object's name, the call whose result is meant, and the key in a result that is a dict.
Source = tuple[str, str | None, Any]


class Packet(NamedTuple):
    """What one call sends."""

    collected: Piece
    calls: dict[str, SentCall]
    # The Output's metrics that are metric objects or their results.
    logged: dict[str, Source]
    # From `evaluate`: the metric objects that it has changed.
    states: dict[str, Any]


@dataclass
class Collected:
    """A step's output, without what has become a part of `packet`."""

    output: Output
    packet: Packet | None = None
    numbers: dict[str, Any] = field(default_factory=dict)


class Collector:
    def __init__(self, device: torch.device, batch_size: int, allows_hooks: bool) -> None:
        self._device, self._batch_size, self._allows_hooks = device, batch_size, allows_hooks
        self._objects: MetricObjects | None = None
        self.has_collected_in_evaluation = False
        self.left_by_evaluate = b""

    def find_metric_objects(self, holders: list[Holder]) -> None:
        self.close()
        self._objects = MetricObjects(holders)

    def close(self) -> None:
        if self._objects:
            self._objects.close()

    @property
    def objects(self) -> MetricObjects:
        assert self._objects is not None
        return self._objects

    def needs_hooks(self) -> bool:
        return self._allows_hooks and bool(self.objects.all)

    def run_step(self, step: Callable[[], Output], samples: int, trains: bool) -> Collected:
        part = min(max(samples, 1) / self._batch_size, 1) if trains else None
        recorder = CallRecorder(self.objects.all, part)
        with recorder.recording():
            output = step()
        if not output.collect and not self.objects.all and not _has_metric_object(output):
            return Collected(output)

        metrics, logged = self._split_metrics(output, recorder, trains)
        maker = PieceMaker(not trains, recorder.find_result)
        values = named(output.collect, "the Output's collect")
        pieces = {name: maker.make(value, name) for name, value in values.items()}
        packet = Packet(("dict", pieces), recorder.take(maker), logged, {})
        if not (pieces or packet.calls or logged):
            return Collected(output)
        if trains and (packet.calls or logged) and not self._allows_hooks:
            raise InputError(
                "the step uses a torchmetrics object in training, so the optimizer must run on "
                "the devices. Remove `update: shards` or `consistency` from the job, or use the "
                "object only `if not model.training`"
            )
        self.has_collected_in_evaluation |= not trains
        numbers = maker.numbers | (maker.lengths if current.probing and trains else {})
        return Collected(replace(output, metrics=metrics), packet, numbers)

    def calls_ignored(self) -> contextlib.AbstractContextManager[None]:
        return CallRecorder(self.objects.all, 1).recording()

    @contextlib.contextmanager
    def calls_refused(self, method: str) -> Iterator[None]:
        recorder = CallRecorder(self.objects.all, 1)
        with recorder.recording():
            yield
        if recorder:
            raise InputError(
                f"the task's {method} uses a torchmetrics object, but not every device runs it.\n"
                "Fix: use the object in step, or use a function of torchmetrics.functional here"
            )

    def for_hooks(self, packet: Packet | None, samples: int) -> bytes:
        if packet is None or current.probing:
            return b""
        data = _encoded(tuple(packet))
        if len(data) * self._batch_size > _MOST_BYTES_A_BATCH * max(samples, 1):
            raise InputError(
                f"the step collects {len(data) >> 20} MiB from {samples} samples, but the limit "
                f"for a batch is {_MOST_BYTES_A_BATCH >> 20} MiB; collect only what the hooks need"
            )
        return data

    def with_prediction(self, packet: Packet, prediction: bytes) -> bytes:
        return _encoded((_FIRST_OF_BATCH, decode(prediction), tuple(packet)))

    def receive(self, sent: list[bytes], numbers: Mapping[str, float]) -> list[dict[str, Any]]:
        """Update the metric objects, and return what gradsum.collected() gives to the hooks."""
        packets = [Packet(*decode(data)) for data in sent]
        if not packets:
            return [{}]
        for packet in packets:
            self.objects.load(packet.states)
        logged = {name: source for packet in packets for name, source in packet.logged.items()}
        whole = {metric for metric, call, _ in logged.values() if call is None}
        joiner = Joiner(numbers, self._device)
        with self._reset_around(whole):
            collected = self._join(packets, joiner)
            for name, (metric, call, key) in logged.items():
                result = joiner.results[call] if call else self.objects.all[metric].compute()
                current.logged |= _numbers(name, result if key is None else result[key])
        return [collected]

    def evaluate(self, method: Callable[[list[Any]], Any], entries: list[Any]) -> dict[str, float]:
        packets = []
        for index, entry in enumerate(entries):
            if _is_first_of_batch(entry):
                _, entries[index], fields = entry
                packets.append(Packet(*fields))
        logged = {name: source for packet in packets for name, source in packet.logged.items()}
        used = {call[0] for packet in packets for call in packet.calls.values()}
        results: dict[str, float] = {}
        # All devices take the changes from the commit, which may never come.
        undone = self.objects.all if self._allows_hooks or current.probing else used
        with (
            self.objects.changes_noted(undone) as states,
            self._reset_around({metric for metric, *_ in logged.values()}),
        ):
            batches = [self._join([packet], Joiner({}, self._device)) for packet in packets]
            for name, (metric, _, key) in logged.items():
                result = self.objects.all[metric].compute()
                results |= _numbers(name, result if key is None else result[key])
            with offering(batches):
                results |= named_numbers(method(entries), "evaluate")
        carries = states and self._allows_hooks
        self.left_by_evaluate = encode((("dict", {}), {}, {}, states)) if carries else b""
        return results

    def _join(self, packets: list[Packet], joiner: Joiner) -> dict[str, Any]:
        repeat_calls(self.objects.all, [packet.calls for packet in packets], joiner)
        collected: dict[str, Any] = joiner.join([p.collected for p in packets], "collect")
        return collected

    @contextlib.contextmanager
    def _reset_around(self, names: set[str]) -> Iterator[None]:
        for name in names:
            self.objects.all[name].reset()
        yield
        for name in names:
            self.objects.all[name].reset()

    def _split_metrics(
        self, output: Output, recorder: CallRecorder, trains: bool
    ) -> tuple[dict[str, Any], dict[str, Source]]:
        """Return the ordinary metrics, and Packet.logged."""
        metrics: dict[str, Any] = {}
        logged: dict[str, Source] = {}
        for name, value in named(output.metrics, "the Output's metrics").items():
            if is_collection(value):
                raise InputError(
                    f'metrics["{name}"] is a MetricCollection; give its metrics, as in '
                    "Output(metrics=dict(collection.items()))"
                )
            if is_metric(value):
                logged[name] = (self.objects.name_of(value), None, None)
            elif source := recorder.source_of(value):
                logged[name] = (source[1], source[0] if trains else None, source[2])
            else:
                metrics[name] = value
        return metrics, logged


def _has_metric_object(output: Output) -> bool:
    return isinstance(output.metrics, Mapping) and any(map(is_metric, output.metrics.values()))


def _is_first_of_batch(entry: Any) -> bool:
    is_triple = type(entry) is tuple and len(entry) == 3
    return is_triple and isinstance(entry[0], str) and entry[0] == _FIRST_OF_BATCH


def _numbers(name: str, result: Any) -> dict[str, float]:
    """A metric that gives a dict gives a number for each key."""
    if not isinstance(result, Mapping):
        return named_numbers({name: result}, "metric object")
    single = {key: value for key, value in result.items() if torch.as_tensor(value).numel() == 1}
    return named_numbers({f"{name}/{key}": value for key, value in single.items()}, "metric object")


def _encoded(value: object) -> bytes:
    try:
        return encode(value)
    except NotPlainError as error:
        raise InputError(
            f"the step collects {error}, or gives it to a metric object, but it can't be sent to "
            f"other devices; use {PLAIN_DATA}"
        ) from None
