"""gradsum.train, which runs a job from a script or a notebook."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from gradsum import _stored_class as stored_class
from gradsum._command import run_command
from gradsum._errors import InputError, TrainingError, type_name
from gradsum._progress_bar import ProgressBar
from gradsum._record_reader import RecordReader
from gradsum._task import Task

# The keywords that are flags of `gradsum train`. All others are keys of the job file.
_FLAGS = {
    *("cpus", "gpus", "workers", "shards", "threads", "loaders", "max_samples", "root"),
    *("allow_change", "no_lock", "trace", "metrics_listen", "token_file", "peer_timeout"),
    *("chunk_size", "bucket_size", "connections", "no_shared_memory"),
}
_JOB_FILE_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Result:
    """A finished run."""

    out: Path
    records: list[dict[str, Any]] = field(repr=False)
    """All of the run's records, as in metrics.jsonl, with NaN for null."""
    weights: dict[str, torch.Tensor] = field(repr=False)
    """The final state_dict, on the CPU."""

    def export(
        self, folder: str | os.PathLike[str], *, best: bool = False, force: bool = False
    ) -> Path:
        """Have the task's `save` write the model, as `gradsum export --with-task` does."""
        flags = _as_flags({"with_task": True, "best": best, "force": force})
        destination = _absolute(folder)
        arguments = ["export", str(self.out), str(destination), *flags]
        run_command(arguments, ProgressBar(is_shown=False).on_line)
        return destination


def train(
    task: type[Task] | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    on_record: Callable[[dict[str, Any]], object] | None = None,
    progress_bar: bool = True,
    **settings: Any,
) -> Result:
    """Run a job to its end, or resume it, as `gradsum train` does.

    `task` is a subclass of Task, a job file, or a value for the job file's `task`. The settings are
    the job file's keys, such as batch_size, and the command's flags, such as cpus.

    Raises InputError for a mistake in the job or its data, and TrainingError for other failures.
    Ctrl-C, or an exception in `on_record`, is raised once the job has saved a checkpoint.
    """
    run = _absolute(out)
    flags = {name: settings.pop(name) for name in _FLAGS & settings.keys()}
    reader, bar = RecordReader(run / "metrics.jsonl"), ProgressBar(progress_bar)

    def pass_on_records() -> None:
        for record in reader.read_new():
            bar.on_record(record)
            if on_record is not None:
                on_record(record)

    with contextlib.ExitStack() as stack:
        stack.callback(bar.close)
        if isinstance(task, str | os.PathLike) and os.fspath(task).endswith(_JOB_FILE_SUFFIXES):
            job = [str(_absolute(task)), *(f"{k}={_as_json(k, v)}" for k, v in settings.items())]
        else:
            root = _absolute(flags.get("root") or ".").resolve()
            flags["root"] = root
            name = stack.enter_context(_named_for_job(task, run, root))
            job = [stack.enter_context(_job_file({"task": name, **settings}))]
        arguments = ["train", *job, *_as_flags({"out": run, **flags})]
        run_command(arguments, bar.on_line, pass_on_records, _in_pythons_terms)
    return Result(run, reader.read_all(), load_file(run / "model.safetensors"))


def _absolute(path: str | os.PathLike[str]) -> Path:
    """The command can't take such a path for a flag."""
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def _named_for_job(task: object, run: Path, root: Path) -> Iterator[str]:
    """Yields the job's `task`."""
    if isinstance(task, str):
        yield task
        return
    if isinstance(task, Task):
        raise InputError(
            f"gradsum.train needs the class {type(task).__name__} itself, since each device makes "
            "its own object; give the constructor's arguments as args={...}"
        )
    if not (isinstance(task, type) and issubclass(task, Task)):
        what = f"the class {task.__name__}" if isinstance(task, type) else type_name(task)
        raise InputError(
            f"gradsum.train needs a subclass of gradsum.Task or a job file, not {what}"
        )
    file = stored_class.path_for(task, run.resolve())
    with _kept_unless_accepted(file):
        stored_class.store(task, file)
        # Relative if possible, so that a project may move with its runs.
        yield f"{file.relative_to(root) if file.is_relative_to(root) else file}:{task.__name__}"


@contextlib.contextmanager
def _kept_unless_accepted(file: Path) -> Iterator[None]:
    """A call that is refused must leave the run's class as it was, with the data that it holds."""
    earlier = file.with_suffix(f".{os.getpid()}.earlier")
    if existed := file.exists():
        shutil.copyfile(file, earlier)
    try:
        yield
    except (InputError, TrainingError):
        written = file.with_name("job.yaml")
        if existed:
            earlier.replace(file)
        elif not (written.is_file() and file.name.encode() in written.read_bytes()):
            file.unlink(missing_ok=True)
        raise
    finally:
        earlier.unlink(missing_ok=True)


@contextlib.contextmanager
def _job_file(settings: Mapping[str, Any]) -> Iterator[str]:
    entries = (f"{json.dumps(key)}: {_as_json(key, value)}" for key, value in settings.items())
    with tempfile.TemporaryDirectory(prefix="gradsum-train-") as folder:
        file = Path(folder, "job.json")
        file.write_text(f"{{{', '.join(entries)}}}", "utf-8", "surrogateescape")
        yield str(file)


def _as_json(key: str, value: Any) -> str:
    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise InputError(
            f"{key} holds {type_name(other)}, but a job's settings are numbers, strings, lists "
            "and dicts. The task's class may use any other object as a global variable"
        )

    return json.dumps(value, ensure_ascii=False, default=plain)


def _as_flags(values: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple | range):
            value = ",".join(map(str, value)) or None
        if value is not None and value is not False:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _in_pythons_terms(message: str) -> str:
    message = re.sub(r"\S*/gradsum-train-[^/]*/job\.json(:\d+)*", "gradsum.train", message)
    if keys := re.findall(r"--allow-change ([\w.]*\w)", message):
        return f"{message}\nIn gradsum.train, that is allow_change={list(dict.fromkeys(keys))}."
    return message
