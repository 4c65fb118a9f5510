"""What a run says about where its time goes."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

from forked import Job

PARTS = ["seconds/data", "seconds/compute", "seconds/network", "seconds/wait"]


@pytest.mark.long
def test_slow_loading_shows_in_the_records_and_gets_one_remedy(tmp_path):
    job = Job(tmp_path, "targets.py:SlowToLoad", batch_size=4, steps=45)
    run = job.train("--cpus 1")

    records = job.records("train")
    assert all(record[part] >= 0 for record in records for part in PARTS)
    assert sum(record["seconds/data"] for record in records) > 0.15 * len(records)
    accounted = sum(record[part] for record in records[1:] for part in PARTS)
    assert abs(accounted - (records[-1]["time"] - records[0]["time"])) < 0.5
    assert run.log.count("more --loaders") == 1


def test_a_trace_has_every_process_and_spans_that_nest(tmp_path):
    job = Job(tmp_path, "targets.py:Targets", batch_size=4, steps=5)
    job.train("--workers 2 --cpus 1 --shards 2 --chunk-size 100 --trace trace.json")

    events = json.loads((tmp_path / "trace.json").read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert sorted(name.split()[0] for name in names.values()) == [
        "coordinator", "the", "the", "worker", "worker",
    ]  # fmt: skip
    spans = [event for event in events if event["ph"] == "X"]
    expected = {"step 5", "load samples", "forward", "backward", "push", "sum and update", "pull"}
    assert expected <= {span["name"] for span in spans}
    lanes = defaultdict(list)
    for span in spans:
        lanes[span["tid"]].append((span["ts"], -span["dur"]))
    for lane in lanes.values():
        for (begin, minus), (later, later_minus) in pairwise(sorted(lane)):
            assert later >= begin - minus or later - later_minus <= begin - minus
