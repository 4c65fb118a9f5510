"""A Python task as the C++ step loop sees it. worker/task/workload.h has the contracts."""

import codecs
import contextlib
import math
import os
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.jit._fuser import optimized_execution

from gradsum._attributes import Attributes
from gradsum._batch import describe_shapes, to_device
from gradsum._batch_norm import BatchNormSync
from gradsum._call_site import call_path, call_site
from gradsum._collector import Collected, Collector
from gradsum._compiled_losses import cut_graphs_at_losses, when_compiling
from gradsum._data_source import DataSource
from gradsum._errors import InputError, type_name
from gradsum._gathered import Value, put_together, take_apart
from gradsum._global_counters import counters_restored
from gradsum._holders import find_holders
from gradsum._loaders import Loaders
from gradsum._model import Entry, Model
from gradsum._model_attributes import ModelAttributes
from gradsum._output import Output
from gradsum._predictions import encode_predictions
from gradsum._progress import AT_START, ProgressFields, current
from gradsum._samples import Batch, Samples
from gradsum._seeds import hash64, seed_all
from gradsum._sources import Sources
from gradsum._task import Task
from gradsum._task_loading import Batching, TaskSpec, load_task
from gradsum._task_members import overrides
from gradsum._terms import Term, as_output, expand_terms
from gradsum._update import Update


class Workload:
    def __init__(
        self,
        task: str,
        folder: bytes,
        args_json: str,
        origins: dict[str, str],
        seed: int,
        device: str,
        loaders: int,
        batching: tuple[Any, ...] = (),
        allows_hooks: bool = True,
    ) -> None:
        path = Path(os.fsdecode(folder)).absolute()
        spec = TaskSpec(task, path, args_json, origins, seed, Batching(*batching))
        self._device, self._batching = torch.device(device), spec.batching
        self._collector = Collector(self._device, spec.batching.batch_size, allows_hooks)
        self._probing = contextlib.ExitStack()
        current.fields, current.probing, current.logged = AT_START, False, {}
        # First, so that loaders start while the model is built, and before sys.path is changed.
        self._loaders = Loaders(spec, loaders) if loaders else None
        self._sources = Sources(spec.folder)
        try:
            if self._device.type != "cpu":
                torch.accelerator.set_device_index(self._device)
            self.seed(seed)
            self._task, self._module = load_task(spec, self._sources.read)
            self.seed(seed)
            self._model = Model(self._build_model(), self._device)
            samples = Samples(self._task, spec)
            holders = find_holders(self._model.module, self._task, samples.datasets())
            state = (tensor for _, tensor, _ in self._model.state)
            self._attributes = Attributes(holders, state, self._device)
            self._collector.find_metric_objects(holders)
        except BaseException:
            self._close_sources_and_loaders()
            raise
        self.data = DataSource(
            spec, self._task, samples, self._loaders, self._attributes, self._device
        )
        self._has_batch_loss = overrides(self._task, "batch_loss")
        self.attributes = ModelAttributes(self._attributes, self._model)
        self.update = Update(
            self._task,
            self._model,
            samples.datasets(),
            self._attributes,
            self.data.guard,
            self._collector,
        )
        # Last, because torch.jit.script could not compile the check that BatchNormSync installs.
        self._batch_norm = BatchNormSync()
        when_compiling(self._prepare_compiler)

    def state(self) -> list[Entry]:
        return self._model.state

    def tables(self) -> Mapping[str, object]:
        return self._model.find_tables()

    def source_hash(self) -> int:
        text = self._sources.text_of(self._module)
        if text is None:
            return 0
        return hash64(text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))

    def sources(self) -> list[tuple[str, str, bytes]]:
        return self._sources.listed()

    def set_progress(self, fields: ProgressFields) -> None:
        current.fields = fields

    def set_mode(self, mode: str) -> None:
        self._attributes.accept(self._model.set_mode(mode))

    def set_probing(self, probing: bool) -> None:
        self._probing.close()
        self._batch_norm.probing = current.probing = probing
        self._attributes.set_thorough(probing)
        if probing:
            self._probing.enter_context(counters_restored(self._module))
        if "torch._dynamo" in sys.modules:
            self._prepare_compiler()

    def seed(self, seed: int) -> None:
        seed_all(seed, self._device)

    def other_generators(self) -> int:
        return hash64(pickle.dumps((random.getstate(), np.random.get_state())))

    def step(
        self, batch: Batch, preserve: bool
    ) -> tuple[dict[str, Term], dict[str, Term], list[bytes], dict[str, Value], bytes]:
        """Return the losses, the metrics, the predictions, and what is gathered and collected."""
        trains = batch.split == "train"
        collected = self._collector.run_step(
            lambda: as_output(self._call(self._task.step, batch, preserve)), batch.size, trains
        )
        output = collected.output
        gathered = take_apart(output.gather)
        if gathered and not self._has_batch_loss:
            raise InputError(
                "the task's step gathers values, but the task has no batch_loss(model, gathered) "
                "to take them"
            )
        if self._has_batch_loss and trains and not gathered:
            raise InputError(
                "the task has batch_loss, so in training its step must return "
                'gradsum.Output(gather={"name": ...})'
            )
        return (
            expand_terms(output.losses, "losses", batch.size),
            expand_terms(output.metrics, "metrics", batch.size)
            | expand_terms(collected.numbers, "collect", batch.size),
            self._predictions(collected, batch) if not trains and self.evaluates() else [],
            gathered,
            self._collector.for_hooks(collected.packet if trains else None, batch.size),
        )

    def has_batch_loss(self) -> bool:
        return self._has_batch_loss

    def batch_loss(
        self, values: dict[str, Value], samples: int
    ) -> tuple[dict[str, Term], dict[str, Term]]:
        """Return the losses and the metrics."""
        gathered = put_together(values)
        try:
            with self._collector.calls_refused("batch_loss"):
                result = self._run(self._task.batch_loss, gathered, shown=gathered)
        except RuntimeError as error:
            if "not have been used in the graph" not in str(error):
                raise
            raise InputError(
                "batch_loss takes a gradient by something that only step has used, but the "
                "gathered values don't lead back there until batch_loss has returned.\nFix: gather "
                "the input of the layer whose gradient it needs, and apply that layer in batch_loss"
            ) from None
        output = Output() if result is None else as_output(result, "batch_loss", "batch_loss")
        if output.gather or output.collect or output.predictions is not None:
            raise InputError("batch_loss may return only losses and metrics; step gives the rest")
        return (
            expand_terms(output.losses, "losses", samples),
            expand_terms(output.metrics, "metrics", samples),
        )

    def has_reference_loss(self) -> bool:
        return type(self._task).reference_loss is not Task.reference_loss

    def reference_loss(self, batch: Batch) -> torch.Tensor | None:
        with self._collector.calls_ignored():
            loss = self._call(self._task.reference_loss, batch, preserve=True)
        if self.has_reference_loss() and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            raise InputError("the task's reference_loss must return a tensor with one number")
        return None if loss is None else loss.float().reshape(())

    def call_site(self) -> str:
        return call_site()

    def call_path(self) -> str:
        return call_path()

    def backward(self, loss: torch.Tensor) -> None:
        torch.autograd.backward(loss)

    def on_state_written(self) -> None:
        self._model.load_extra_state()

    def sync_batch_norm(self, enabled: bool) -> None:
        self._batch_norm.enable(enabled)

    def compiles_batch_norm(self) -> bool:
        return self._batch_norm.is_compiled

    def lr_factor(self, step: int) -> float:
        factor = self._task.lr_factor(step)
        if not hasattr(factor, "__float__"):
            raise InputError(f"the task's lr_factor returned {type_name(factor)}, not a number")
        return float(factor)

    def evaluates(self) -> bool:
        return overrides(self._task, "evaluate") or bool(self._collector.objects.all)

    def evaluate(self, predictions: list[Any]) -> dict[str, float]:
        return self._collector.evaluate(self._task.evaluate, predictions)

    def collected_by_evaluate(self) -> bytes:
        return self._collector.left_by_evaluate

    def collects_evaluation_batches(self) -> bool:
        return self._collector.has_collected_in_evaluation

    def save(self, folder: bytes, has_state: bool) -> None:
        lost = [name for name in self._task.checkpointed if not name.startswith("_")]
        if lost and not has_state:
            raise InputError(
                f"the run has no checkpoint of its last step, so the task's save wouldn't have the "
                f'trained "{lost[0]}". Export to a file, without --with-task'
            )
        with torch.no_grad():
            self._task.save(self._model.module, Path(os.fsdecode(folder)))

    def close(self) -> None:
        self._collector.close()
        self.data.on_reading_past(lambda: None)
        self._batch_norm.close()
        self._close_sources_and_loaders()

    def _build_model(self) -> object:
        model = self._task.model()
        if isinstance(model, torch.nn.Module):
            self._task.after_model(model)
        return model

    def _predictions(self, collected: Collected, batch: Batch) -> list[bytes]:
        given = collected.output.predictions
        may_lack = collected.packet is not None or bool(self._collector.objects.all)
        if not overrides(self._task, "evaluate") or (given is None and may_lack):
            given = [None] * batch.size
        encoded = encode_predictions(given, batch.size)
        if collected.packet is not None and encoded:
            encoded[0] = self._collector.with_prediction(collected.packet, encoded[0])
        in_order = iter(encoded)
        return [next(in_order) if counted else b"" for counted in batch.counted]

    def _call(self, method: Callable[[Any, Any], Any], batch: Batch, preserve: bool) -> Any:
        sizes = self._batching
        eval_size = sizes.eval_batch_size or sizes.group_size or sizes.batch_size
        number = math.ceil(batch.first_index / eval_size) if batch.split == "eval" else None
        current.call = batch.size, number
        try:
            on_device = to_device(batch.collated, self._device, preserve)
            return self._run(method, on_device, batch.collated)
        finally:
            current.call = None, None

    def _run(self, method: Callable[[Any, Any], Any], argument: Any, shown: Any) -> Any:
        try:
            # TorchScript's optimizer would hide losses, dropout and BatchNorm from the dispatcher.
            with optimized_execution(False), self.update.around_step():
                return method(self._model.module, argument)
        except Exception as error:
            error.add_note(
                f"in {getattr(method, '__name__', 'step')}, where {describe_shapes(shown)}"
            )
            raise

    def _prepare_compiler(self) -> None:
        cut_graphs_at_losses()
        # Having seen a probe's few samples, torch.compile would give up on fixed shapes.
        if self._batch_norm.probing:
            self._probing.enter_context(torch.compiler.set_stance("force_eager"))

    def _close_sources_and_loaders(self) -> None:
        self._sources.close()
        if self._loaders:
            self._loaders.close()
            self._loaders = None
