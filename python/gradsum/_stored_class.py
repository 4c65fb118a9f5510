"""Carries a task's class to the job's processes, in a file of the run's folder.

The file is a pickle, and so is code as much as a task's .py file is. It never crosses the network.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from gradsum._class_digest import digest_of
from gradsum._errors import InputError

SUFFIX = ".pkl"


def path_for(task_class: type, run: Path) -> Path:
    """The name changes with the class, so a run can tell that its task has been edited."""
    return run / f"task-{digest_of(task_class)}{SUFFIX}"


def store(task_class: type, path: Path) -> None:
    import cloudpickle  # only the caller of gradsum.train needs it

    classes: list[type] = []
    files: set[str] = set()

    class NotingPickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and value.__module__ == "__main__":
                classes.append(value)
            elif isinstance(value, CodeType):
                # cloudpickle would drop the file's name, by which gradsum tells two losses apart.
                files.add(value.co_filename)
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    data = io.BytesIO()
    pickle.dump((sys.version_info[:2], [str(Path(entry).absolute()) for entry in sys.path]), data)
    pickler = NotingPickler(data)
    try:
        pickler.dump(task_class)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"{task_class.__name__} uses a global variable that can't be sent to the job's "
            f"processes: {error}.\nFix: make that object inside the task. Give a tracker's log "
            "function to gradsum.train as on_record"
        ) from error
    # A notebook's cells are in no file, but tracebacks and torch.jit.script need their text.
    cells = {file: linecache.getlines(file) for file in files if not Path(file).exists()}
    pickler.dump((list(classes), cells))

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_bytes(data.getbuffer())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path, class_name: str) -> ModuleType:
    """Return a module that has the class under that name."""
    with path.open("rb") as file:
        release, search_path = pickle.load(file)
        if release != sys.version_info[:2]:
            raise InputError(f"{path} can be read only by Python {release[0]}.{release[1]}")
        sys.path[:0] = [entry for entry in search_path if entry not in sys.path]
        unpickler = pickle.Unpickler(file)
        task_class = unpickler.load()
        classes, cells = unpickler.load()
    # Samples and saved state name their classes.
    for kind in classes:
        setattr(sys.modules["__main__"], kind.__name__, kind)
    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    module = sys.modules.get(task_class.__module__)
    if task_class.__module__ == "__main__" or getattr(module, class_name, None) is not task_class:
        module = ModuleType(path.stem)
        setattr(module, class_name, task_class)
    assert module is not None
    return module
