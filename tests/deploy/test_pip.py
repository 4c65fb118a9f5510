"""Each way to install with pip, in a new environment."""

import os
import shutil
import zipfile

import pytest

from installed import (
    assert_runs_the_examples_with_other_libraries,
    assert_trains_both_kinds_of_task,
    copy_source,
    final_accuracy,
    pip,
)
from programs import run

BESIDE_GRPCIO_AND_TENSORBOARD = """
import concurrent.futures

import grpc
from torch.utils.tensorboard import SummaryWriter

from task import Spirals


class Beside(Spirals):
    def model(self):
        echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("a", {"b": echo})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        self.kept, self.echo = server, channel.unary_unary("/a/b")
        self.writer = SummaryWriter("own-events")
        return super().model()

    def step(self, model, batch):
        assert self.echo(b"hello", timeout=60) == b"hello"
        self.writer.add_scalar("own", 1.0)
        self.writer.flush()
        return super().step(model, batch)
"""


@pytest.fixture(autouse=True)
def free_the_disk(tmp_path):
    yield
    for name in ("env", "source"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)


def new_environment(folder):
    run("/usr/bin/python3", "-m", "venv", folder / "env")
    return folder / "env/bin"


def assert_trains_beside_grpcio_and_tensorboard(commands, folder):
    pip(commands, "install", "grpcio", "tensorboard")
    (folder / "beside.py").write_text(BESIDE_GRPCIO_AND_TENSORBOARD)
    flags = ["--out=beside", "--cpus=1", "--shards=2", "task=beside.py:Beside"]
    run(commands / "gradsum", "train", "job.yaml", *flags, cwd=folder)
    assert final_accuracy(folder / "beside") > 0.95
    assert any((folder / "own-events").iterdir())


def without_system_libraries():
    """The words that run a command as on a host that has none of the build's packages."""
    stems = ("grpc", "gpr", "absl", "protobuf", "prometheus", "yaml-cpp", "xxhash")
    stems += ("gif", "jpeg", "lept", "openjp2", "png", "tiff", "webp")
    known = {line.split()[-1] for line in run("ldconfig", "-p").splitlines() if "=>" in line}
    files = {os.path.realpath(f) for f in known if any(f"/lib{stem}" in f for stem in stems)}
    assert files
    return [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        *(w for f in files for w in ("--bind", "/dev/null", f)),
    ]


def test_pip_installs_from_a_folder(tmp_path):
    commands, source = new_environment(tmp_path), copy_source(tmp_path)
    pip(commands, "install", ".", cwd=source)
    shutil.rmtree(source)
    assert_trains_both_kinds_of_task(commands, tmp_path)
    assert_trains_beside_grpcio_and_tensorboard(commands, tmp_path)


def test_pip_installs_from_git(tmp_path):
    commands = new_environment(tmp_path)
    pip(commands, "install", f"git+file://{copy_source(tmp_path)}")
    assert_trains_both_kinds_of_task(commands, tmp_path)
    assert_runs_the_examples_with_other_libraries(commands, tmp_path)


def test_a_wheel_brings_its_libraries_and_asks_for_its_torch(tmp_path):
    commands, source = new_environment(tmp_path), copy_source(tmp_path)
    pip(commands, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("gradsum-*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = " ".join(archive.namelist())
    assert "libgrpc++" in names
    assert not [name for name in ("libtorch", "libc10", "libcudart", "libnccl") if name in names]
    assert "libgradsum_cuda.so" in names

    pip(commands, "install", "--no-deps", wheel)
    assert "has no torch" in run(commands / "server", "--version", succeeds=False)
    pip(commands, "install", wheel)
    assert "Version: 2.11.0" in pip(commands, "show", "torch")
    assert_trains_both_kinds_of_task(commands, tmp_path, prefix=without_system_libraries())
    # No GPU is needed to see that GPU support and all that it links can be loaded.
    load = "import ctypes, gradsum, torch; ctypes.CDLL(gradsum.__path__[0] + sys.argv[1])"
    run(commands / "python", "-c", f"import sys; {load}", "/lib/libgradsum_cuda.so")
    assert_runs_the_examples_with_other_libraries(commands, tmp_path)


def test_it_builds_against_the_newest_torch(tmp_path):
    commands, source = new_environment(tmp_path), copy_source(tmp_path)
    pip(commands, "install", "torch", "auditwheel", "patchelf", "scikit-build-core")
    before = pip(commands, "show", "torch").splitlines()[1]
    assert before != "Version: 2.11.0"
    pip(commands, "install", "--no-build-isolation", source)
    assert pip(commands, "show", "torch").splitlines()[1] == before
    assert_trains_both_kinds_of_task(commands, tmp_path)
    assert_trains_beside_grpcio_and_tensorboard(commands, tmp_path)

    pip(commands, "install", "--no-deps", "torch==2.11.0")
    refusal = run(commands / "worker", "--version", succeeds=False)
    assert f"built against torch {before.split()[1]}" in refusal
    assert "has torch 2.11.0" in refusal
