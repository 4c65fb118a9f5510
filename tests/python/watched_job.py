"""A job of real processes that is held up until a test lets it go."""

import contextlib
import json
import re
import time

from processes import Job, wait_until
from tasks.watched import settings


class WatchedJob(Job):
    """Ends the processes that it has started on leaving its `with`."""

    def __init__(self, folder, task="watched.py:Watched", **more_settings):
        self.brake = folder / "brake"
        super().__init__(folder, task, **settings(self.brake) | more_settings)
        self.brake.touch()
        self._processes = contextlib.ExitStack()
        self.security = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._processes.close()

    def launch(self, program, *arguments):
        return self._processes.enter_context(self.start(program, *arguments, *self.security))

    def start_server(self, *flags):
        ports = [f"--{flag}=127.0.0.1:0" for flag in ("listen", "metrics-listen", "health-listen")]
        self.server = self.launch("server", self.file, "--out", self.out, *ports, *flags)
        self.address = logged_address(self.server, "listening on ")
        self.metrics_address = logged_address(self.server, "metrics are at http://")
        return self.server

    def start_shard(self, *flags):
        return self.launch("server", "--join", self.address, *flags)

    def start_worker(self, *flags, cpus=1):
        return self.launch(
            "worker", "--server", self.address, "--cpus", cpus, "--threads", 1, *flags
        )

    def ask(self, *flags):
        return self.gradsum("status", "--server", self.address, *self.security, *flags).output

    def status(self):
        return json.loads(self.ask("--json"))

    def wait_for_status(self, condition, what):
        """Return the first status that meets the condition."""
        seen = []

        def is_met():
            time.sleep(0.4)  # Asking without a pause would take a whole core.
            seen.append(self.status())
            return condition(seen[-1])

        wait_until(is_met, what)
        return seen[-1]


def logged_address(process, words_before):
    pattern = re.compile(re.escape(words_before) + r"([\d.]+:\d+)")
    process.wait_for(lambda: pattern.search(process.log), f"it logs {words_before!r}")
    return pattern.search(process.log)[1]
