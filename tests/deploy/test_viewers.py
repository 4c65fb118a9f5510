"""Real Prometheus, grpcurl and TensorBoard look at a job."""

import contextlib
import http.client
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

from processes import DEADLINE_SECONDS, Process, wait_until
from programs import CHECKOUT, daemon, free_ports, run
from watched_job import WatchedJob


def get_json(port, path, **query):
    """Return None until the server is up."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE_SECONDS)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError):
        connection.request("GET", f"{path}?{urlencode(query)}")
        reply = connection.getresponse()
        return None if reply.status == 503 else json.load(reply)
    return None


@pytest.fixture
def job(tmp_path):
    with WatchedJob(tmp_path) as job:
        yield job


def test_every_query_of_the_dashboard_returns_data(job, tmp_path):
    job.start_server()
    job.start_worker("--no-shared-memory", cpus=2)
    job.wait_for_status(lambda status: status["last_evaluation"], "it has evaluated")
    target = {"job_name": "gradsum", "static_configs": [{"targets": [job.metrics_address]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    (port,) = free_ports(1)

    def query(expression):
        variables = {"$job": "gradsum", "$instance": ".*", "$__rate_interval": "1m"}
        for name, value in variables.items():
            expression = expression.replace(name, value)
        reply = get_json(port, "/api/v1/query", query=expression)
        assert reply is None or reply["status"] == "success", (expression, reply)
        return reply and reply["data"]["result"]

    dashboard = json.loads((CHECKOUT / "deploy/grafana/dashboard.json").read_text())
    listen = f"--web.listen-address=127.0.0.1:{port}"
    with daemon(tmp_path / "prometheus.log", "prometheus", listen, cwd=tmp_path):
        wait_until(lambda: query("count_over_time(gradsum_step[1m]) > 3"), "it has scraped")
        targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
        assert len(targets) >= len(dashboard["panels"]) > 0
        for target in targets:
            series = query(target["expr"])
            assert series, target
            for label in target.get("legendFormat", "").split("{{")[1:]:
                assert label.partition("}}")[0] in series[0]["metric"], target
        for variable in dashboard["templating"]["list"][1:]:
            selector, _, label = variable["query"].removeprefix("label_values(").rpartition(", ")
            assert label.removesuffix(")") in query(selector)[0]["metric"], variable


def test_grpcurl_lists_and_calls_the_services(job):
    job.start_server("--insecure")
    grpcurl = ["grpcurl", "-plaintext"]
    services = run(*grpcurl, job.address, "list").split()
    ours = {f"gradsum.v1.{name}Service" for name in ("Coordinator", "Shard", "Status")}
    assert ours | {"grpc.health.v1.Health"} <= set(services)
    for service in services:
        assert "rpc " in run(*grpcurl, job.address, "describe", service)
    assert "SERVING" in run(*grpcurl, job.address, "grpc.health.v1.Health/Check")

    call = [job.address, "gradsum.v1.StatusService/GetStatus"]
    reply = json.loads(run(*grpcurl, *call))
    assert reply["job"]["state"] == "STATE_WAITING"


@contextlib.contextmanager
def browser():
    # Chromium would otherwise look up its maker's hosts.
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=flags)
        yield chromium.new_page(viewport={"width": 1240, "height": 640})


class TensorBoard:
    def __init__(self, folder, *flags):
        (self.port,) = free_ports(1)
        program = Path(sys.executable).with_name("tensorboard")
        flags = ["--logdir=run/tensorboard", "--host=127.0.0.1", f"--port={self.port}", *flags]
        self.running = daemon(folder / "tensorboard.log", program, *flags, cwd=folder)

    def losses(self, split):
        """Return (step, time, loss) for each point that it shows."""
        if "loss" not in (get_json(self.port, "/data/plugin/scalars/tags") or {}).get(split, {}):
            return []
        points = get_json(self.port, "/data/plugin/scalars/scalars", run=split, tag="loss")
        return [(step, time, loss) for time, step, loss in points]


@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_an_open_tensorboard_drops_the_steps_that_were_rolled_back(job, load_fast):
    server = job.start_server("--shards=2", "checkpoint.every_steps=20")
    shard = job.start_shard()
    job.start_worker()
    job.wait_for_status(lambda status: status["checkpoint_step"] > 0, "it has saved")
    board = TensorBoard(job.folder, f"--load_fast={load_fast}", "--reload_interval=1")
    with board.running:
        wait_until(
            lambda: len(board.losses("train")) % 20 in range(1, 8), "it is past a checkpoint"
        )
        shard.popen.kill()
        job.start_shard()
        job.wait_for_status(lambda status: status["rollbacks"] == 1, "it has rolled back")
        job.brake.unlink()
        server.finish()
        for split in ("train", "eval"):
            logged = [
                (line["step"], line["time"], pytest.approx(line["loss"], rel=1e-6))
                for line in job.records(split)
            ]
            wait_until(lambda: board.losses(split) == logged, f"it shows {split}")  # noqa: B023


def test_tensorboard_draws_the_curves(tmp_path):
    """Saves its picture as $GRADSUM_SCREENSHOT, if that is set."""
    job = CHECKOUT / "examples/fashion_mnist.yaml"
    with Process(tmp_path, "gradsum", "train", job, "--out=run", "--threads=1") as train:
        train.finish()
    board = TensorBoard(tmp_path)
    with board.running, browser() as page:
        wait_until(lambda: board.losses("train") and board.losses("eval"), "it has read the run")
        # With WebGL, the curves would be pixels and not elements.
        query = urlencode({"tagFilter": "^(loss|metric/accuracy)$", "forceSVG": "true"})
        page.goto(f"http://127.0.0.1:{board.port}/?{query}#timeseries")
        page.get_by_role("button", name="Close side pane").click()

        def curves():
            paths = page.query_selector_all("line-chart .series-view svg path")
            return [path for path in paths if path.get_attribute("d").count("L") >= 9]

        wait_until(lambda: len(curves()) >= 4, "two charts have two curves each")
        page.screenshot(path=os.environ.get("GRADSUM_SCREENSHOT", tmp_path / "tensorboard.png"))
