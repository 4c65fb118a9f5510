"""A job of a task in tasks/live.py that goes on until a test has seen enough."""

import collections

from plain_loop import assert_equals_plain_loop
from watched_job import WatchedJob


class LiveJob(WatchedJob):
    def __init__(self, folder, task="Endless", **settings):
        defaults = {"optimizer": None, "epochs": 100_000, "checkpoint": False}
        super().__init__(folder, f"live.py:{task}", **defaults | settings)
        self.brake.unlink()
        (folder / "updates").touch()

    def updates(self, worker):
        """The steps that its first device has made, each with a weight after it."""
        lines = map(str.split, (self.folder / "updates").read_text().split("\n")[:-1])
        return [(int(step), bias) for pid, step, bias in lines if int(pid) == worker.popen.pid]

    def wait_for_updates(self, *workers):
        """Wait until each has made several more than any can have had under way."""
        for worker in workers:
            goal = len(self.updates(worker)) + 3

            def has_made_them(worker=worker, goal=goal):
                assert self.server.popen.poll() is None, self.server.log
                return len(self.updates(worker)) >= goal

            worker.wait_for(has_made_them, "it makes updates")

    def finish(self, *members):
        """End the job, and check it against a plain loop of as many epochs."""
        (self.folder / "enough").touch()
        for process in (self.server, *members):
            process.finish()
        self.settings["epochs"] = self.records("train")[-1]["epoch"]
        assert_equals_plain_loop(self)

    def assert_no_step_was_redone(self):
        lines = (self.folder / "updates").read_text().splitlines()
        counts = collections.Counter(tuple(map(int, line.split()[:2])) for line in lines)
        assert [update for update, count in counts.items() if count > 1] == []
        assert {step for _, step in counts} == {record["step"] for record in self.records("train")}
