"""Uses an installed gradsum outside the checkout."""

import json
import shutil

from processes import wait_until
from programs import CHECKOUT, daemon, run

BUILD_SECONDS = 3600
USE_THE_EXAMPLES = """
import sys

import gradsum, nbclient, nbformat, torch, transformers

assert gradsum.__file__.startswith(sys.prefix)
waves = gradsum.train("copied/examples/lightning_module/job.yaml", out="waves", cpus=3)
assert waves.records[-1]["metric/explained"] > 0.9

lora = gradsum.train("copied/examples/lora/job.yaml", out="lora", cpus=1, steps=2, batch_size=3)
loaded = transformers.AutoModelForCausalLM.from_pretrained(lora.export("adapter"), dtype="float32")
name = "model.layers.0.self_attn.q_proj.lora_B.default.weight"
assert loaded.state_dict()[name].any()
assert torch.equal(loaded.state_dict()[name], lora.weights[f"base_model.model.{name}"])

notebook = nbformat.read("copied/examples/notebook.ipynb", as_version=4)
nbclient.NotebookClient(notebook, timeout=600).execute()
assert float(notebook.cells[-1].outputs[-1].data["text/plain"]) > 0.9
"""


def copy_source(folder):
    """A repository of the checkout's files as they are now."""
    source = folder / "source"
    listed = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT
    )
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, source / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "--message=Test"]):
        run("git", *words, cwd=source)
    return source


def pip(commands, *words, **options):
    return run(commands / "python", "-m", "pip", *words, timeout=BUILD_SECONDS, **options)


def final_accuracy(out):
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["metric/accuracy"]


def train_as_processes(commands, folder, job, *, prefix=()):
    """Return the accuracy that a server, a joined shard and a worker of two devices reach."""
    options = {"cwd": folder, "env": {"PATH": "/usr/bin:/bin", "HOME": str(folder)}}
    out, log = folder / "run", folder / "log"
    shutil.rmtree(out, ignore_errors=True)
    flags = ["--out", out, "--listen=127.0.0.1:0", "--shards=2"]
    with daemon(log, *prefix, commands / "server", *job, *flags, **options) as server:
        wait_until(lambda: (out / "address").exists() or server.poll() is not None, "it listens")
        assert server.poll() is None, log.read_text()
        address = (out / "address").read_text().strip()
        assert "waiting" in run(
            *prefix, commands / "gradsum", "status", "--server", address, **options
        )
        with daemon(log, *prefix, commands / "server", "--join", address, **options) as shard:
            run(*prefix, commands / "worker", "--server", address, "--cpus=2", **options)
            assert (server.wait(60), shard.wait(60)) == (0, 0), log.read_text()
    return final_accuracy(out)


def assert_trains_a_native_task(commands, folder, **options):
    job = [shutil.copy(CHECKOUT / "examples/fashion_mnist.yaml", folder), "epochs=1"]
    assert train_as_processes(commands, folder, job, **options) > 0.8


def assert_runs_the_examples_with_other_libraries(commands, folder):
    examples = shutil.copytree(CHECKOUT / "examples", folder / "copied/examples")
    shutil.copy(CHECKOUT / "LICENSE", examples.parent)
    pip(commands, "install", "-r", examples / "requirements.txt", "nbclient", "ipykernel")
    (folder / "use.py").write_text(USE_THE_EXAMPLES)
    run(commands / "python", "use.py", cwd=folder, timeout=BUILD_SECONDS)


def assert_trains_both_kinds_of_task(commands, folder, **options):
    run(commands / "gradsum", "init", cwd=folder)
    assert train_as_processes(commands, folder, ["job.yaml"], **options) > 0.95
    assert_trains_a_native_task(commands, folder, **options)
