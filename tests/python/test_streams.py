"""Jobs that train and evaluate on an IterableDataset, against plain PyTorch loops."""

import importlib
import re

import pytest

from gradsum import InputError
from marks import long
from plain_loop import assert_equals_plain_loop, train_plainly
from processes import Job

KEEP_ALL = {"every_steps": 1, "keep": 1000}


def job_of(folder, args, **settings):
    length = {} if "steps" in settings else {"epochs": 3}
    return Job(folder, "drawn.py:Streamed", args=args, **{"batch_size": 8} | length | settings)


def numbers_read(folder):
    """For each process."""
    return [list(map(int, log.read_text().split())) for log in folder.glob("read-*")]


@pytest.mark.parametrize(
    ("args", "layout", "settings"),
    [
        ({"size": 43, "fade": "steps_done"}, "--cpus 2", {}),
        long({"size": 24, "fade": "steps_done"}, "--workers 2 --loaders 2", {"update": "devices"}),
        long({"size": 43, "fade": "epochs_done"}, "--cpus 2 --max-samples 3", {"drop_last": True}),
        long({"size": 3}, "--cpus 2", {}),
        long({"kind": "Shuffled"}, "--cpus 3", {"steps": 40}),
        long({"size": 43}, "--workers 2", {"consistency": {"mode": "async", "max_staleness": 0}}),
        long({"size": 48, "fade": "steps_done"}, "--cpus 3 --loaders 1", {"stream_shards": 4}),
        long({"size": 43}, "--cpus 2", {"stream_shards": 4, "drop_last": True}),
    ],
)
def test_equals_a_plain_loop(tmp_path, args, layout, settings):
    job = job_of(tmp_path, args, **settings)
    job.train(layout)
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"stream_shards": 4},
        {"consistency": {"mode": "async", "max_staleness": 3}},
        {"consistency": {"mode": "local", "steps": 4}},
    ],
)
def test_each_epoch_uses_every_sample_once(tmp_path, settings):
    job = job_of(tmp_path, {"kind": "Strided", "size": 41}, **settings)
    job.train("--workers 2")
    for epoch in (1, 2, 3):
        records = [record for record in job.records("train") if record["epoch"] == epoch]
        assert sum(record["metric/sum"] for record in records) == sum(range(41))
        assert sum(record["metric/squares"] for record in records) == sum(n * n for n in range(41))
    assert [record["step"] for record in job.records("eval")] == [6, 12, 18]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "step"),
    [("Counting", 9), ("Sticky", 9), ("Sticky", 6), ("Forgetful", 9), ("Turning", 9)],
)
def test_a_resume_is_exact_whatever_the_streams_state_is_worth(tmp_path, kind, step):
    first = job_of(tmp_path / "first", {"kind": kind, "size": 43}, checkpoint=KEEP_ALL)
    first.train("--cpus 1")
    job = first.copy_as_of(step, tmp_path / "second")
    log = job.train("--cpus 1").log
    assert_equals_plain_loop(job)
    assert ("reads past the used samples" in log) == (kind == "Forgetful")


@pytest.mark.long
@pytest.mark.parametrize("shards", [{}, {"stream_shards": 2}])
def test_a_resume_with_a_state_dict_skips_the_used_samples(tmp_path, shards):
    args, settings = {"kind": "Resumable", "logs": True}, {"batch_size": 100, **shards}
    job_of(tmp_path, args, steps=40, **settings).train("--cpus 1")
    for log in tmp_path.glob("read-*"):
        log.unlink()
    job = job_of(tmp_path, args, steps=43, **settings)
    job.train("--cpus 2")
    assert len(numbers_read(tmp_path)) == 2
    assert not [n for numbers in numbers_read(tmp_path) for n in numbers if 200 <= n < 3300]
    plain = train_plainly(job.settings, evaluates=False)
    assert [r["metric/sum"] for r in job.records("train")] == [r["metric/sum"] for r in plain.steps]


@pytest.mark.long
@pytest.mark.parametrize(("shuffled", "shards"), [(True, {}), (False, {"stream_shards": 2})])
def test_a_hugging_face_stream_resumes_exactly(tmp_path, monkeypatch, shuffled, shards):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    importlib.import_module("tasks.parquet").write_files(tmp_path, files=4, rows=30)
    settings = {"batch_size": 12, "epochs": 3, "checkpoint": KEEP_ALL, **shards}
    args = {"files": str(tmp_path), "shuffled": shuffled}
    first = Job(tmp_path / "first", "parquet.py:Parquet", args=args, **settings)
    first.train("--cpus 1")
    job = first.copy_as_of(15, tmp_path / "second")
    log = job.train("--cpus 2").log
    assert_equals_plain_loop(job)
    assert ("leaves out the buffer of its shuffle" in log) == shuffled


@pytest.mark.long
def test_with_stream_shards_each_of_four_workers_reads_under_a_third(tmp_path):
    job = job_of(tmp_path, {"size": 4096, "logs": True}, batch_size=64, epochs=1, stream_shards=16)
    job.train("--workers 4 --threads 1")
    assert_equals_plain_loop(job)
    assert len(numbers_read(tmp_path)) == 4
    assert max(map(len, numbers_read(tmp_path))) < 4096 / 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("args", "settings", "steps", "expected"),
    [
        ({"kind": "Unlike"}, {}, 2, "other samples on one device than on another"),
        ({"kind": "Once", "size": 20}, {}, 3, "gives no sample in epoch 2"),
        ({"kind": "Undivided", "size": 20}, {"stream_shards": 2}, 0, "begin with the same samples"),
        ({"size": 0}, {}, 0, "training stream is empty"),
        ({"size": 3}, {"stream_shards": 4}, 0, "shard 3 of the training stream has 0 samples"),
        ({"size": 20}, {"schedule": "cosine"}, 0, "set `steps` in place of `epochs`"),
    ],
)
def test_a_bad_stream_is_named_and_the_steps_before_it_are_kept(
    tmp_path, args, settings, steps, expected
):
    job = job_of(tmp_path, args, **settings)
    assert re.search(expected, job.train("--cpus 2", exit_code=2).log)
    assert job.checkpoints() == ([steps] if steps else [])


@pytest.mark.long
def test_a_stream_may_share_a_generator_with_a_task_that_has_hooks(tmp_path):
    job = Job(tmp_path, "drawn.py:Steered", batch_size=8, steps=6)
    job.train("--cpus 1")
    assert_equals_plain_loop(job)


@pytest.mark.long
@pytest.mark.parametrize(
    ("steers", "layout", "expected"),
    [
        ("task", "--cpus 1 --loaders 1", 'depends on the task\'s "level"'),
        ("stream", "--cpus 1", 'changes its stream\'s "weights"'),
    ],
)
def test_a_hook_that_steers_the_stream_stops_the_job_in_time(tmp_path, steers, layout, expected):
    job = Job(tmp_path, "drawn.py:Steered", args={"steers": steers}, batch_size=8, steps=6)
    assert expected in job.train(layout, exit_code=2).log
    assert job.checkpoints() == [3]


@pytest.mark.long
@pytest.mark.parametrize("loaders", [0, 1])
def test_a_long_read_past_used_samples_is_reported_as_progress(tmp_path, loaders):
    job_of(tmp_path, {"kind": "Slow"}, steps=20).train("--cpus 1")
    job = job_of(tmp_path, {"kind": "Slow"}, steps=21)
    assert "reading past samples" in job.train(f"--cpus 1 --loaders {loaders}").log


ENDLESS = """
class Endless(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(int, 1)
class InThreeFiles(Endless):
    num_shards = 3
    def shard(self, count, index): return self
"""


@pytest.mark.parametrize(
    ("stream", "more", "shards", "expected"),
    [
        ("Endless", "", 0, "evaluation stream has more than 1,000,000 samples"),
        ("Endless", "", 2, r"needs the training stream to have a method shard\(count, index\)"),
        ("InThreeFiles", "", 4, "stream_shards is 4, but the training stream's num_shards is 3"),
        ("Endless", "def sample_order(self, *_): return [0]", 0, "which has no indices"),
    ],
)
def test_a_stream_that_cannot_work_is_refused_at_the_start(
    make_workload, stream, more, shards, expected
):
    body = f"def dataset(self, split): return {stream}()\n{more}"
    with pytest.raises(InputError, match=expected):
        make_workload(body, prelude=ENDLESS, shards=shards).data.describe("eval")
