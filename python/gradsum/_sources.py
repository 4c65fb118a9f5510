"""The text of the user's own modules that a task uses, which is part of a run's identity."""

import ast
import contextlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from gradsum._errors import printable

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parent)
_INSTALLED = {"site-packages", "dist-packages"}


class _RecordedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


class Sources:
    """Construct it just before the task's module is imported.

    Until it is closed, a module that is imported late runs with the text that was recorded.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._seen = set(sys.modules)
        self._files: dict[str, tuple[Path, bytes]] = {}
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._files or target is not None:
            return None
        file, text = self._files[name]
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or Path(spec.origin).resolve() != file:
            return None
        spec.loader = _RecordedLoader(name, spec.origin, text)
        return spec

    def read(self, task_module: ModuleType | None = None) -> None:
        """Read the modules that are new. Call it soon after an import, as files get edited."""
        for name, module in list(sys.modules.items()):
            if name in self._seen and module is not task_module:
                continue
            self._seen.add(name)
            path = _file_of(module)
            if path and (module is task_module or _is_the_users(path)):
                self._add(name, path)

    def listed(self) -> list[tuple[str, str, bytes]]:
        """For each module: its name, its path within the job's folder or "", and its text."""
        self.read()
        return [
            (printable(name), printable(self._within_folder(path)), text)
            for name, (path, text) in sorted(self._files.items())
        ]

    def text_of(self, module: ModuleType) -> bytes | None:
        return self._files[module.__name__][1] if module.__name__ in self._files else None

    def _add(self, name: str, path: Path) -> None:
        if name in self._files or not path.is_file():
            return
        text = path.read_bytes()
        self._files[name] = path.resolve(), text
        # A function such as evaluate may import a module much later.
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        for imported in _imports(text, package):
            if found := _find_users_module(imported):
                self._add(imported, found)

    def _within_folder(self, path: Path) -> str:
        return str(path.relative_to(self._folder)) if path.is_relative_to(self._folder) else ""


def _file_of(module: object) -> Path | None:
    # Not getattr, which makes a lazy module import its contents.
    file = inspect.getattr_static(module, "__file__", None)
    return Path(file) if isinstance(file, str) and file.endswith(".py") else None


def _is_the_users(path: Path) -> bool:
    if _INSTALLED.intersection(path.parts):
        return False
    return not any(map(path.resolve().is_relative_to, _NOT_THE_USERS))


def _imports(text: bytes, package: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError, ImportError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _find_users_module(name: str) -> Path | None:
    """Unlike importlib's find_spec, this runs no package's code."""
    if name in sys.modules:
        return None
    for root in sys.path:
        stem = Path(root, *name.split("."))
        for path in (stem / "__init__.py", stem.with_name(stem.name + ".py")):
            with contextlib.suppress(OSError):
                if path.is_file():
                    return path if _is_the_users(path) else None
    return None
