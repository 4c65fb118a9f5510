#!/usr/bin/env python3
"""Checks gradsum on this host's GPUs, and prints a report to paste into a bug.

It needs a driver, Python 3.12 and torch 2.11. On a host with one card, that card plays both GPUs.
"""

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

# In the kit this file lies at the top.
ROOT = next(folder for folder in Path(__file__).resolve().parents if (folder / "build").is_dir())
PART_SECONDS = 450
FAILURE_LINES = 40
END_TO_END, COLLECTIVE, NVML = "end_to_end/end_to_end_test", "gpu/collective_test", "gpu/nvml_test"


@dataclass(frozen=True)
class Part:
    title: str
    # GoogleTest programs, each with a filter, and files in tests/gpu.
    programs: Sequence[tuple[str, str]] = ()
    python: Sequence[str] = ()
    # Its tests measure or fill the GPU's memory.
    one_at_a_time: bool = False
    # Settings of bench/versus_ddp.py.
    benchmarks: Sequence[str] = ()


PARTS = {
    "gpu": Part(
        "collectives, C++ tasks, wire formats and Python features",
        [
            (COLLECTIVE, "*"),
            ("gpu/gpu_group_test", "*"),
            (END_TO_END, "*Gpu*Test.*-*Memory*:*Failure*"),
        ],
        ["test_features.py", "test_traffic.py"],
    ),
    "equivalence": Part(
        "precisions, losses, state and optimizers against plain loops",
        python=[
            "test_equivalence.py",
            "test_exactness.py",
            "test_own_optimizers.py",
            "test_losses_and_data.py",
            "test_libraries.py",
        ],
    ),
    "memory": Part(
        "the memory report, the peak with Adam, and running out of memory",
        [(NVML, "*"), (END_TO_END, "*GpuMemory*")],
        ["test_out_of_memory.py", "test_peak_memory.py"],
        one_at_a_time=True,
    ),
    "failures": Part(
        "killed workers, GPUs and servers",
        [(END_TO_END, "*Gpu*Failure*")],
        ["test_killed_worker.py"],
    ),
    "nccl": Part(
        "two NCCL ranks", [(COLLECTIVE, "*TheGpus"), (END_TO_END, "*GpuPair*:*GpuBatchNorm*")]
    ),
    "benchmark": Part(
        "ResNet-50 in bf16 beside a plain loop", benchmarks=["gpu-embedded", "gpu-server"]
    ),
    "gpt2": Part("compiled GPT-2 with clipping beside a plain loop", benchmarks=["gpu-gpt2"]),
}


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    output: str


class Runner:
    """Runs one part's commands, all within one deadline."""

    def __init__(self, environment: dict[str, str], jobs: int) -> None:
        self._environment, self._jobs = environment, jobs
        self._deadline = time.monotonic() + PART_SECONDS

    def run(self, name: str, *command: str | Path) -> Outcome:
        with subprocess.Popen(
            command,
            cwd=ROOT,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=self._deadline - time.monotonic())[0]
            except subprocess.TimeoutExpired as error:
                so_far = (error.output or b"").decode(errors="replace")
                output = f"{so_far}\nThe part's {PART_SECONDS} s were over."
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return Outcome(name, process.returncode == 0, output)

    def google_tests(self, program: str, pattern: str) -> list[Outcome]:
        path = ROOT / "build/tests" / program
        listing = self.run(program, path, "--gtest_list_tests", f"--gtest_filter={pattern}")
        names = [
            suite + test
            for suite, tests in re.findall(r"^(\S+\.).*\n((?:  .*\n)+)", listing.output, re.M)
            for test in re.findall(r"^  (\S+)", tests, re.M)
        ]
        if not names:
            return [Outcome(f"listing {program}", False, listing.output)]
        with ThreadPoolExecutor(self._jobs) as pool:
            return list(pool.map(lambda n: self.run(n, path, f"--gtest_filter={n}"), names))

    def python_tests(self, file: str) -> list[Outcome]:
        flags = ["-rpfE", "--tb=short", f"-n={self._jobs}", "-p", "no:cacheprovider", "-p", "xdist"]
        whole = self.run(file, sys.executable, "-m", "pytest", *flags, f"tests/gpu/{file}")
        passed = re.findall(r"^PASSED (.*)", whole.output, re.M)
        return [Outcome(name, True, "") for name in passed] + ([] if whole.passed else [whole])


def environment_for(part: str, cards: int) -> dict[str, str]:
    """No card means simulated GPUs."""
    torch = Path(str(metadata.distribution("torch").locate_file("torch")))
    libraries = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]
    modules = [ROOT / "build/python", ROOT / "site"]
    settings = {"GRADSUM_PYTHON": sys.executable, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    if not PARTS[part].benchmarks:
        # TF32 would round more coarsely than the references on the CPU.
        settings["NVIDIA_TF32_OVERRIDE"] = "0"
        settings["OMP_NUM_THREADS"] = "1"
    if cards == 0:
        modules.append(ROOT / "tests/gpu/simulator/python")
        settings["GRADSUM_GPU_RUNTIME"] = str(ROOT / "build/lib/libgradsum_simulated_gpu.so")
        settings["SIMULATED_GPUS"] = "2"
    elif cards == 1 and not PARTS[part].benchmarks:
        settings["GRADSUM_GPU_RUNTIME"] = str(ROOT / "build/lib/libgradsum_shared_card.so")
        if part == "nccl":
            settings["SHARED_CARD_NCCL"] = "1"
    for name, folders in (("LD_LIBRARY_PATH", libraries), ("PYTHONPATH", modules)):
        settings[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
    return os.environ | settings


def run_part(name: str, cards: int) -> Iterator[Outcome]:
    part = PARTS[name]
    jobs = 1 if part.one_at_a_time else min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
    runner = Runner(environment_for(name, cards), jobs)
    for program, pattern in part.programs:
        if cards > 0 or program != NVML:
            yield from runner.google_tests(program, pattern)
    for file in part.python:
        yield from runner.python_tests(file)
    if part.benchmarks:
        rows = ["--only", *part.benchmarks, "--rounds=5", "--seconds=2"]
        outcome = runner.run(name, sys.executable, "bench/versus_ddp.py", *rows)
        # A missed target is a figure to report, and no fault of the host's.
        measured = outcome.passed or "under target" in outcome.output
        if measured:
            print(indented(outcome.output))
        yield Outcome(name, measured, outcome.output)


def describe_host(simulated: bool) -> int:
    """Prints what a bug report needs, and returns the number of cards."""
    sys.path.append(str(ROOT / "site"))  # torch looks for NumPy
    import torch  # slow, so not before the arguments are checked

    version = ROOT / "VERSION"
    print(f"gradsum GPU check, {version.read_text().strip() if version.exists() else 'a checkout'}")
    print(f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    if simulated:
        print("SIMULATED GPUs: nothing below ran on hardware")
        return 0
    cards = torch.cuda.device_count()
    if cards == 0:
        sys.exit("error: torch sees no GPU. Check nvidia-smi, or pass --simulated")
    print(*{torch.cuda.get_device_name(card) for card in range(cards)}, f"x {cards}")
    with suppress(OSError):
        print(Path("/proc/driver/nvidia/version").read_text().splitlines()[0])
    if cards == 1:
        print("One card plays both GPUs. They sum through host memory, except in the part nccl.")
    return cards


def indented(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:12} {part.title}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all, listed below")
    parser.add_argument("--simulated", action="store_true", help="use simulated GPUs")
    parser.add_argument("--log", type=Path, help="a file for the whole output of what fails")
    flags = parser.parse_args()
    if unknown := [name for name in flags.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if (ROOT / "VERSION").exists() and sys.version_info[:2] != (3, 12):
        parser.error("the kit is built for Python 3.12")

    # So that the commands under way are ended too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    cards, failures = describe_host(flags.simulated), []
    for name in flags.parts or PARTS:
        print(f"\n{name}: {PARTS[name].title}", flush=True)
        if cards == 0 and (name == "nccl" or PARTS[name].benchmarks):
            print("  not run: it needs a real GPU")
            continue
        began = time.monotonic()
        outcomes = list(run_part(name, cards))
        failed = [outcome for outcome in outcomes if not outcome.passed]
        for outcome in failed:
            tail = "\n".join(outcome.output.splitlines()[-FAILURE_LINES:])
            print(f"  FAILED {outcome.name}\n{indented(tail)}")
        skipped = [each for each in outcomes if each.passed and "[  SKIPPED ]" in each.output]
        for outcome in skipped:
            print(f"  skipped {outcome.name}")
        passed = len(outcomes) - len(failed) - len(skipped)
        counts = f"{passed} passed, {len(failed)} failed, {len(skipped)} skipped"
        print(f"  {counts}, in {time.monotonic() - began:.0f} s", flush=True)
        failures += failed
        if flags.log:
            flags.log.write_text("".join(f"==== {f.name}\n{f.output}\n" for f in failures))
    print(f"\n{'FAIL' if failures else 'PASS'}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
