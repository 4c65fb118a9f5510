"""gradsum export reads and writes what PyTorch does. Exporting a file shows how it was read."""

import argparse
import os
import resource
import signal
import subprocess
import tarfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from marks import long

GRADSUM = Path(os.environ.get("GRADSUM_BIN", Path(__file__).parents[2] / "build/bin")) / "gradsum"
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

Tensors = dict[str, torch.Tensor]


class MakesFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return os.mkdir, (str(self.path),)


def export(*arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [GRADSUM, "export", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def exported(source: Path, *flags: str) -> Any:
    target = source.parent / "exported.pt"
    result = export(source, target, *flags)
    assert result.returncode == 0, result.stderr
    return torch.load(target, weights_only=True)


def refusal(source: Path) -> str:
    target = source.parent / "exported.pt"
    result = export(source, target)
    assert result.returncode == 2, result.stderr
    assert str(source) in result.stderr
    assert not target.exists()
    return result.stderr


def assert_same(actual: Tensors, expected: Tensors) -> None:
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


def every_dtype_and_shape() -> Tensors:
    return {
        f"{dtype} {shape} é": torch.randint(0, 100, shape).to(dtype)
        for dtype in FLOATS + INTEGERS
        for shape in [(), (0,), (2, 0, 3), (3, 5), (70000,)]
    }


def save_in_old_format(contents: Any, path: Path, **options: Any) -> None:
    torch.save(contents, path, _use_new_zipfile_serialization=False, **options)


def rewrite_record(path: Path, name: str, change: Callable[[bytes], bytes]) -> None:
    with zipfile.ZipFile(path) as archive:
        records = {record: archive.read(record) for record in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for record, data in records.items():
            archive.writestr(record, change(data) if record.endswith(name) else data)


@pytest.fixture
def run(tmp_path: Path) -> Path:
    (tmp_path / "run").mkdir()
    save_file(network().state_dict(), tmp_path / "run/model.safetensors")
    return tmp_path / "run"


@pytest.fixture
def file(tmp_path: Path) -> Path:
    return tmp_path / "weights.bin"


def test_a_run_loads_strictly(run: Path) -> None:
    network().load_state_dict(exported(run), strict=True)


def test_key_and_prefix_suit_a_data_parallel_checkpoint(run: Path) -> None:
    checkpoint = exported(run, "--key", "state_dict", "--prefix", "module.")
    assert list(checkpoint) == ["state_dict"]
    nn.ModuleDict({"module": network()}).load_state_dict(checkpoint["state_dict"], strict=True)


@pytest.mark.parametrize("save", [save_file, torch.save, long(save_in_old_format)])
def test_every_dtype_and_shape_survives(file: Path, save: Callable[[Tensors, Path], None]) -> None:
    tensors = every_dtype_and_shape()
    save(tensors, file)
    assert_same(exported(file), tensors)


@pytest.mark.parametrize(
    ("save", "protocol"),
    [(torch.save, 2), (torch.save, 5), (save_in_old_format, 2), long(save_in_old_format, 5)],
)
def test_views_and_parameters_keep_their_values(file: Path, save: Any, protocol: int) -> None:
    base = torch.randn(2, 3, 4, 5)
    tagged = nn.Parameter(torch.randn(3))
    vars(tagged)["no_decay"] = True
    tensors = {
        "base": base,
        "tied": base,
        "slice": base[1, :, 1::2].transpose(0, 2),
        "expanded": base[0, 0, 0].expand(3, 5),
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "parameter": nn.Parameter(torch.randn(3)),
        "tagged": tagged,
        "buffer": nn.Buffer(torch.randn(2)),
    }
    save(tensors, file, pickle_protocol=protocol)
    assert_same(exported(file), tensors)


def test_weights_saved_from_a_gpu_are_read(file: Path) -> None:
    state = network().state_dict()
    torch.save(state, file)
    rewrite_record(file, "data.pkl", lambda data: data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    assert b"cuda:1" in file.read_bytes()
    assert_same(exported(file), state)


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict", "net"])
def test_a_training_checkpoint_is_unwrapped(file: Path, key: str) -> None:
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3, 3, 3)).sum().backward()
    optimizer.step()
    notes = {"args": argparse.Namespace(lr=0.1, tags={"a"}), "best": torch.tensor(0.9), 3: 2**70}
    torch.save({**notes, "optimizer": optimizer.state_dict(), key: model.state_dict()}, file)
    assert_same(exported(file), model.state_dict())


def test_nothing_in_a_file_is_run(file: Path) -> None:
    marker = file.parent / "marker"

    torch.save({"model": {"w": torch.ones(2)}, "extra": MakesFolder(marker)}, file)
    assert_same(exported(file), {"w": torch.ones(2)})
    assert not marker.exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (network(), "whole pickled model"),
        ({"epoch": 1, "model": network()}, "whole pickled model"),
        ({"G": network().state_dict(), "D": network().state_dict()}, "dicts of tensors (G, D)"),
        ([torch.ones(2)], "no dict of tensors"),
        ({"w": torch.eye(2).to_sparse()}, '"w" is no dense tensor'),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "unsupported dtype"),
    ],
)
def test_other_contents_are_explained(file: Path, contents: Any, cause: str) -> None:
    torch.save(contents, file)
    assert cause in refusal(file)


def test_torchscript_is_explained(file: Path) -> None:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.jit.script(nn.Linear(2, 2)).save(str(file))
    assert "TorchScript" in refusal(file)


@pytest.mark.long
def test_an_old_checkpoint_from_a_gpu_is_read_and_nothing_in_it_is_run(file: Path) -> None:
    marker = file.parent / "marker"
    others = [torch.ones(3).to(dtype) for dtype in (torch.complex128, torch.float8_e4m3fn)]
    state = network().state_dict()
    save_in_old_format({"others": others, "model": state, "extra": MakesFolder(marker)}, file)
    file.write_bytes(file.read_bytes().replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"))
    assert b"cuda:1" in file.read_bytes()
    assert_same(exported(file), state)
    assert not marker.exists()


@pytest.mark.long
def test_a_whole_model_in_the_old_format_is_explained(file: Path) -> None:
    save_in_old_format(network(), file)
    assert "whole pickled model" in refusal(file)


@pytest.mark.long
def test_a_tar_archive_is_explained(file: Path, run: Path) -> None:
    with tarfile.open(file, "w") as archive:
        archive.add(run, "run")
    assert "tar archive" in refusal(file)


def test_a_tensor_larger_than_its_data_is_refused(file: Path) -> None:
    torch.save({"w": torch.ones(4)}, file)
    rewrite_record(file, "data/0", lambda data: data[:-1])
    assert '"w" reaches beyond its data' in refusal(file)


def test_a_folder_without_final_weights_is_refused(run: Path) -> None:
    (run / "model.safetensors").unlink()
    assert "has no model.safetensors" in refusal(run)


def test_the_input_is_never_overwritten(run: Path) -> None:
    before = (run / "model.safetensors").read_bytes()
    assert export(run, run / "../run/model.safetensors").returncode == 2
    assert (run / "model.safetensors").read_bytes() == before


def test_a_failed_write_leaves_the_old_file(run: Path, file: Path) -> None:
    def limit_file_size() -> None:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

    file.write_text("old")
    result = export(run, file, "--force", preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert "cannot write" in result.stderr
    assert file.read_text() == "old"
    assert set(file.parent.iterdir()) == {run, file}
