"""pip's build backend: scikit-build-core compiles, and auditwheel bundles the system's libraries.

With `pip install -C bundle=no`, the result uses those libraries where they are.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from scikit_build_core import build

Settings = dict[str, str | list[str]]

# These libraries come with torch, and a process must not hold two copies.
_NOT_BUNDLED = ("libtorch*", "libc10*", "libcudart*", "libnccl*", "libnvrtc*")
_BUILD_FOLDER = Path("build-wheel")

build_sdist = build.build_sdist


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(_split(config_settings)[1])


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return build.prepare_metadata_for_build_wheel(metadata_directory, _split(config_settings)[1])


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    bundle, settings = _split(config_settings)
    settings = {
        "build-dir": str(_BUILD_FOLDER),
        "cmake.define.GRADSUM_TORCH_DIR": str(_libtorch_folder(_clear_build_folder() / "torch")),
        "cmake.define.CMAKE_INSTALL_RPATH_USE_LINK_PATH": "OFF" if bundle else "ON",
        **settings,
    }
    if not bundle:
        return build.build_wheel(wheel_directory, settings, metadata_directory)
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as bundled:
        _bundle(Path(plain, build.build_wheel(plain, settings, metadata_directory)), bundled)
        (wheel,) = Path(bundled).iterdir()
        shutil.copy(wheel, wheel_directory)
        return wheel.name


def dynamic_metadata(_settings: object, _project: object) -> dict[str, list[str]]:
    """scikit-build-core's hook for the dependencies, among them the torch that is built against."""
    release = metadata.version("torch").partition("+")[0]
    return {"dependencies": [f"torch=={release}", "cloudpickle>=3", "numpy", "safetensors", "tqdm"]}


def dynamic_wheel(_settings: object) -> dict[str, bool]:
    """Says that an sdist's dependencies don't bind the wheels built from it."""
    return {"dependencies": True}


def _split(config_settings: Settings | None) -> tuple[bool, Settings]:
    """Returns whether to bundle, and scikit-build-core's settings."""
    settings = dict(config_settings or {})
    bundle = settings.pop("bundle", "yes")
    if bundle not in ("yes", "no"):
        sys.exit(f"bundle={bundle}: it must be yes or no")
    return bundle == "yes", settings


def _clear_build_folder() -> Path:
    """Returns a link in the build folder to torch's site-packages.

    pip puts torch in a new place for every build. The link gives ccache a stable path.
    """
    if _BUILD_FOLDER.exists():
        shutil.rmtree(_BUILD_FOLDER)
    _BUILD_FOLDER.mkdir()
    link = _BUILD_FOLDER.absolute() / "site-packages"
    link.symlink_to(str(metadata.distribution("torch").locate_file("")))
    return link


def _libtorch_folder(package: Path) -> Path:
    """conda keeps the headers and libraries in its prefix, and the package only links to them."""
    if (package / "include/ATen").exists():
        return package
    return (package / "lib/libc10.so").resolve().parents[1]


def _bundle(wheel: Path, folder: str) -> None:
    command = [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", folder, str(wheel)]
    command += [f"--exclude={pattern}" for pattern in _NOT_BUNDLED]
    # patchelf is in the scripts folder, and the environment may not be activated.
    path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
    subprocess.run(command, env=os.environ | {"PATH": path}, check=True)
