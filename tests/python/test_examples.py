"""Runs the examples that need no download."""

import json
import os
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
GRADSUM = Path(os.environ.get("GRADSUM_BIN", CHECKOUT / "build/bin")) / "gradsum"
DETECTOR = CHECKOUT / "examples/detector/job.yaml"
RECOMMENDER = CHECKOUT / "examples/recommender/job.yaml"
GAN = CHECKOUT / "examples/gan/job.yaml"
AVERAGED = CHECKOUT / "examples/averaged_weights/job.yaml"
TWO_TOWERS = CHECKOUT / "examples/two_towers/job.yaml"
PACKED_STREAM = CHECKOUT / "examples/packed_stream/job.yaml"


def run_gradsum(*args):
    result = subprocess.run([GRADSUM, *args], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_detector_learns_on_two_devices(tmp_path):
    out = tmp_path / "run"
    run_gradsum("train", DETECTOR, "--out", out, "--cpus", "2", "epochs=1", "args.eval_size=51")

    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["split"], last["samples"]) == ("eval", 51)
    assert {"loss/centre", "loss/box", "loss/kind", "metric/boxes"} <= last.keys()
    assert last["metric/ap50"] > 0.5


@pytest.mark.long
def test_detector_does_not_depend_on_the_split():
    run_gradsum("verify", DETECTOR)


@pytest.mark.long
def test_recommender_learns_on_two_shards(tmp_path):
    out = tmp_path / "run"
    layout = ("--workers", "2", "--cpus", "1", "--shards", "2", "--chunk-size", "1024")
    run_gradsum("train", RECOMMENDER, "--out", out, *layout, "epochs=2")

    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["split"], last["samples"]) == ("eval", 5000)
    assert last["metric/accuracy"] > 0.75


@pytest.mark.long
def test_the_gans_optimizers_take_turns_and_find_the_ring(tmp_path):
    out = tmp_path / "run"
    run_gradsum("train", GAN, "--out", out, "--cpus", "2", "steps=1000")

    records = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert ["loss/critic" in record for record in records[:4]] == [True, False, True, False]
    assert records[-1]["metric/off_ring"] < 0.6


@pytest.mark.long
def test_the_averaged_classifier_learns_and_stops_early(tmp_path):
    out = tmp_path / "run"
    run_gradsum("train", AVERAGED, "--out", out, "--cpus", "2")

    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] < 3000
    assert last["metric/accuracy"] > 0.9


@pytest.mark.long
def test_the_two_towers_find_each_others_halves(tmp_path):
    out = tmp_path / "run"
    run_gradsum("train", TWO_TOWERS, "--out", out, "--cpus", "2")

    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["samples"]) == (90, 10_000)
    assert last["metric/found"] > 0.05  # Chance is 0.001.


@pytest.mark.long
def test_the_byte_model_learns_from_its_stream(tmp_path):
    out = tmp_path / "run"
    run_gradsum("train", PACKED_STREAM, "--out", out, "--cpus", "2")

    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["split"], last["step"]) == ("eval", 300)
    assert last["loss"] < 3.3  # Chance is 5.5.
