"""What `gradsum status`, /metrics and the health service say of a running job."""

import contextlib
import http.client
import re
import select
import signal
import socket

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import forked
from processes import DEADLINE_SECONDS, wait_until
from tasks.watched import AWKWARD_NAME
from watched_job import WatchedJob, logged_address


class WithForkedWorkers(WatchedJob, forked.Job):
    pass


@pytest.fixture
def job(tmp_path):
    with WithForkedWorkers(tmp_path) as job:
        yield job


def scrape(job):
    """Return the samples as {(name, label values...): value}, with the labels sorted by name."""
    connection = http.client.HTTPConnection(job.metrics_address, timeout=DEADLINE_SECONDS)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {
        (sample.name.removeprefix("gradsum_"), *(v for _, v in sorted(sample.labels.items()))): (
            sample.value
        )
        for family in families
        for sample in family.samples
    }


def is_serving(address, service):
    request = bytes([0x0A, len(service)]) + service.encode()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        return {b"\x08\x01": True, b"\x08\x02": False}[check(request, timeout=DEADLINE_SECONDS)]


def devices(status):
    return [device for worker in status["workers"] for device in worker["devices"]]


@pytest.mark.long
def test_status_follows_a_job_from_waiting_to_finished(job):
    job.start_server("--shards=2", "--min-workers=2", "--linger=600")
    waiting = job.status()
    assert (waiting["state"], waiting["step"], waiting["loss"]) == ("waiting", 0, None)
    assert "1 more shard" in waiting["waiting_for"]

    members = [job.start_shard(), job.start_worker(cpus=2), job.start_worker(cpus=1)]
    running = job.wait_for_status(lambda status: status["step"] >= 6, "six steps are taken")
    record = job.records("train")[running["step"] - 1]
    assert running["loss"] == record["loss"]
    assert running["last_step"]["metrics"] == {AWKWARD_NAME: record[f"metric/{AWKWARD_NAME}"]}
    assert (running["epoch"], running["total_steps"]) == (record["epoch"], 800)
    assert running["seconds_left"] > 0.25 * (800 - running["step"]) * 0.9
    assert sorted(len(worker["devices"]) for worker in running["workers"]) == [1, 2]
    assert {worker["host"] for worker in running["workers"]} == {socket.gethostname()}
    assert sum(device["samples"] for device in devices(running)) == 12
    for device in devices(running):
        assert 0 < device["samples_per_second"] < 12 / 0.25
        assert 50e6 < device["memory_used_bytes"] < device["memory_total_bytes"]

    text = job.ask()
    assert "\x1b" not in text
    assert re.search(r"^step +\d+/800, epoch \d+/200$", text, re.MULTILINE), text
    assert re.search(r"^time left +\d", text, re.MULTILINE), text
    assert len(re.findall(r"cpu \d +\d+ \(\d+%\) +[\d.]+ +[\d.]+/[\d.]+ GiB", text)) == 3, text

    job.brake.unlink()
    for member in members:
        member.finish()
    finished = job.status()
    assert (finished["state"], finished["step"], finished["workers"]) == ("finished", 800, [])
    assert finished["last_evaluation"]["loss"] == job.records("eval")[-1]["loss"]
    assert "the job has finished" in job.start_worker().finish().log
    job.start_shard().finish()
    job.server.popen.terminate()
    job.server.finish()


@pytest.mark.long
def test_status_needs_the_token_and_a_server(job):
    (job.folder / "token").write_text("secret")
    job.security = ["--token-file", "token"]
    job.start_server()
    assert job.status()["state"] == "waiting"
    refused = job.gradsum("status", "--server", job.address, exit_code=2)
    assert "token" in refused.log
    assert refused.output == ""

    job.server.popen.kill()
    job.server.finish(-signal.SIGKILL)
    lost = job.gradsum("status", "--server", job.address, "--connect-timeout=1", exit_code=1)
    assert job.address in lost.log


@pytest.mark.long
def test_metrics_agree_with_the_log(job):
    job.start_server("--linger=600")
    assert scrape(job)["state", "waiting"] == 1
    worker = job.start_worker("--no-shared-memory", cpus=2)
    wait_until(lambda: scrape(job)["step",] > 0, "a step is taken")
    running, host = scrape(job), socket.gethostname()
    assert running["workers",] == running["shards",] == 1
    assert sum(running["device_share_samples", f"cpu {i}", host, "1"] for i in (0, 1)) == 12

    job.brake.unlink()
    worker.finish()
    final, steps, evaluation = scrape(job), job.records("train"), job.records("eval")[-1]
    expected = {
        ("state", "finished"): 1,
        ("state", "training"): 0,
        ("step",): 800,
        ("planned_steps",): 800,
        ("checkpoint_step",): 800,
        ("samples_total",): 800 * 12,
        ("sent_bytes_total",): sum(step["bytes_sent"] for step in steps),
        ("loss", "train"): steps[-1]["loss"],
        ("loss", "eval"): evaluation["loss"],
        ("loss_term", "squares", "train"): steps[-1]["loss/squares"],
        ("metric", AWKWARD_NAME, "eval"): evaluation[f"metric/{AWKWARD_NAME}"],
        ("gradient_norm",): steps[-1]["grad_norm"],
        ("learning_rate",): 0.01,
    }
    assert {key: final.get(key) for key in expected} == pytest.approx(expected)
    assert not [key for key in final if key[0].startswith("device_")]


def test_silent_connections_do_not_keep_a_scrape_out(job):
    job.start_server()
    host, port = job.metrics_address.split(":")
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection((host, port))) for _ in range(4)]
        assert scrape(job)["step",] == 0
        assert select.select(silent, [], [], 0)[0] == [], "it waited for their time to run out"


def test_a_metrics_port_that_is_taken_is_named(job):
    job.start_server()
    flags = ["--out=other", "--listen=127.0.0.1:0", "--metrics-listen", job.metrics_address]
    assert "--metrics-listen" in job.gradsum("server", job.file, *flags, exit_code=1).log


def test_a_shard_is_ready_only_while_it_has_a_coordinator(job):
    server = job.start_server("--shards=2", "--insecure")
    assert is_serving(logged_address(server, "health checks are at "), "ready")
    assert is_serving(job.address, "")
    shard = job.start_shard("--health-listen=127.0.0.1:0")
    health = logged_address(shard, "health checks are at ")
    wait_until(lambda: is_serving(health, "ready"), "the shard is ready")

    server.popen.kill()
    wait_until(lambda: not is_serving(health, "ready"), "the shard is no longer ready")
    assert is_serving(health, "")
    # A scheduler takes 0 for the end of the job.
    shard.popen.terminate()
    shard.finish(3)


@pytest.mark.long
def test_a_worker_can_be_told_to_exit_3_on_leaving(job):
    job.start_server()
    worker = job.start_worker("--exit-3-on-leave")
    job.wait_for_status(lambda status: status["step"] > 0, "a step is taken")
    worker.popen.terminate()
    assert "left the job" in worker.finish(3).log
    job.brake.unlink()
    job.start_worker("--exit-3-on-leave").finish(0)
