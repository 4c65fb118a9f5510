"""The build without root that docs/install.md describes."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from installed import (
    BUILD_SECONDS,
    assert_trains_a_native_task,
    assert_trains_both_kinds_of_task,
    copy_source,
)
from programs import run

NOBODY = 65534


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        yield Path(folder)


def test_a_user_without_root_builds_the_programs_and_then_the_package(home, tmp_path):
    source = shutil.copytree(copy_source(tmp_path), home / "source", ignore=lambda *_: [".git"])
    run("chown", "--recursive", NOBODY, source)
    environment = os.environ | {
        "HOME": str(home),
        "MAMBA_ROOT_PREFIX": str(home / "mamba"),
        "PATH": "/usr/bin:/bin",
    }
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "env": environment}
    prefix = home / "env"

    def micromamba(command, *words):
        words = [shutil.which("micromamba"), command, "--prefix", prefix, *words]
        run(*words, cwd=source, timeout=BUILD_SECONDS, **user)

    micromamba("create", "--yes", "--file=deploy/conda-build.yaml")
    options = [f"-DGRADSUM_TORCH_DIR={prefix}", "-DGRADSUM_BUILD_TESTS=OFF"]
    micromamba("run", "cmake", "-B", "build", "-G", "Ninja", *options)
    micromamba("run", "cmake", "--build", "build", "--parallel", len(os.sched_getaffinity(0)))
    micromamba("run", "cmake", "--install", "build", "--prefix", home / "installed")
    shutil.rmtree(source / "build")
    assert not list((home / "installed").rglob("*.py"))
    linked = run("ldd", home / "installed/bin/worker")
    assert f"{prefix}/lib/libgrpc++" in linked
    assert "python" not in linked
    assert_trains_a_native_task(home / "installed/bin", tmp_path)

    packages = ["pytorch-cpu", "numpy", "pip", "scikit-build-core"]
    micromamba("install", "--yes", "--channel=conda-forge", *packages)
    micromamba("run", "pip", "install", "--no-build-isolation", "-C", "bundle=no", ".")
    assert_trains_both_kinds_of_task(prefix / "bin", tmp_path)
