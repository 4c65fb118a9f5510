"""Finds a job's Task class and constructs it."""

import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from gradsum import _stored_class as stored_class
from gradsum._errors import InputError, suggest
from gradsum._first_use import first_goes_alone
from gradsum._progress import current
from gradsum._seeds import seed_cpu
from gradsum._task import Task
from gradsum._task_members import find_ignored_member


class Batching(NamedTuple):
    """The job's settings that decide how the samples are cut into batches."""

    batch_size: int = 1
    drop_last: bool = False
    # These are 0 if the job doesn't set them.
    shards: int = 0
    eval_batch_size: int = 0
    group_size: int = 0
    epochs: int = 0


@dataclass(frozen=True)
class TaskSpec:
    """The job's settings that make a Task. `origins` says where each was written."""

    task: str
    folder: Path
    args_json: str
    origins: dict[str, str]
    seed: int
    batching: Batching

    def refusal(self, key: str, problem: str) -> InputError:
        origin = self.origins.get(key) or self.origins.get(key.partition(".")[0], "job")
        return InputError(f"{origin}: {problem}")


def load_task(
    spec: TaskSpec, on_import: Callable[[ModuleType], None] = lambda _: None
) -> tuple[Task, ModuleType]:
    """Return the task and the module that the job names."""
    source, _, class_name = spec.task.rpartition(":")
    if not source or not class_name:
        raise spec.refusal("task", f'task "{spec.task}" must be FILE.py:Class or module:Class')
    # A script that parses its arguments on import must not get gradsum's.
    sys.argv = [source]
    current.total_epochs = spec.batching.epochs or None
    seed_cpu(spec.seed)
    if source.endswith(stored_class.SUFFIX):
        module = stored_class.load(_task_file(spec, source), class_name)
    else:
        module = _run_file(spec, source) if source.endswith(".py") else _import_module(spec, source)
    on_import(module)
    task_class = _find_class(spec, module, source, class_name)
    file = Path(getattr(module, "__file__", None) or __file__)
    with first_goes_alone(file if file.exists() else Path(__file__)):
        return construct(task_class, spec), module


def construct(task_class: type[Task], spec: TaskSpec) -> Task:
    args = _checked_args(spec, task_class)
    seed_cpu(spec.seed)
    task = task_class.__new__(task_class)
    vars(task)["folder"] = spec.folder  # also on a frozen dataclass
    task_class.__init__(task, **args)
    return task


def _task_file(spec: TaskSpec, source: str) -> Path:
    path = (spec.folder / Path(source).expanduser()).resolve()
    if not path.is_file():
        neighbours = sorted(file.name for file in path.parent.glob("*.py"))
        hint = f"; {suggest(path.name, neighbours)}" if neighbours else ""
        raise spec.refusal("task", f"there is no task file {path}{hint}")
    return path


def _run_file(spec: TaskSpec, source: str) -> ModuleType:
    path = _task_file(spec, source)
    sys.path.insert(0, str(path.parent))
    name = path.stem.replace(".", "_")
    if name in sys.modules:
        name = f"gradsum_task_{name}"
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    # As for a script, there is no cached bytecode to go stale.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _import_module(spec: TaskSpec, name: str) -> ModuleType:
    hint = f"for a file, write {name}.py"
    if not all(part.isidentifier() for part in name.split(".")):
        raise spec.refusal("task", f'"{name}" is not the name of a module; {hint}')
    sys.path.insert(0, str(spec.folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but one of its imports is not
        if neighbours := sorted(file.stem for file in spec.folder.glob("*.py")):
            hint = suggest(name, neighbours)
        problem = f'there is no module "{name}" in {spec.folder} or on Python\'s path; {hint}'
        raise spec.refusal("task", problem) from None


def _find_class(spec: TaskSpec, module: ModuleType, source: str, name: str) -> type[Task]:
    found = getattr(module, name, None)
    if found is None:
        tasks = [key for key, value in vars(module).items() if _is_task(value)]
        hint = suggest(name, tasks) if tasks else "it defines no subclass of gradsum.Task"
        raise spec.refusal("task", f'{source} has no class "{name}"; {hint}')
    if not _is_task(found):
        raise spec.refusal("task", f"{name} must be a subclass of gradsum.Task")
    if missing := sorted(found.__abstractmethods__):
        raise spec.refusal("task", f"{name} must define {' and '.join(missing)}")
    if problem := find_ignored_member(found):
        raise spec.refusal("task", problem)
    task_class: type[Task] = found
    return task_class


def _is_task(value: object) -> bool:
    return isinstance(value, type) and Task in value.__mro__[1:]


def _checked_args(spec: TaskSpec, task_class: type[Task]) -> dict[str, Any]:
    args: dict[str, Any] = json.loads(spec.args_json or "{}")
    _, *parameters = inspect.signature(task_class.__init__).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for key in args:
        if key not in named and not takes_any:
            raise spec.refusal(f"args.{key}", f'unknown key "{key}" in args; {suggest(key, named)}')
    for key, parameter in named.items():
        if key not in args and parameter.default is parameter.empty:
            problem = f"args.{key} is required by {task_class.__name__}; add it to the job's args"
            raise spec.refusal("args", problem)
        # YAML reads a folder called 2024_01 as the number 202401.
        spelling = spec.origins.get(f"spelling.args.{key}")
        if key in args and spelling and parameter.annotation in (str, "str"):
            args[key] = spelling
    return args
