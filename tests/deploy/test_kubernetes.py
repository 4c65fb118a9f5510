"""The chart, installed by Helm on a real control plane, with its pods as local processes."""

import json
import re
import secrets
import shlex
import shutil
import signal

import pytest
from safetensors.torch import load_file

from container import expand
from control_plane import control_plane
from node import Node
from plain_loop import assert_equals_plain_loop
from processes import TASKS, Job
from programs import CHECKOUT, run
from tasks.watched import settings

CHART = CHECKOUT / "deploy/helm/gradsum"
EXAMPLE = CHECKOUT / "deploy/helm/cpu-example.yaml"
IMAGE = "--set=image=gradsum:test"


class Cluster:
    """One namespace, in which the API server admits only pods of the strictest standard."""

    def __init__(self, api, folder):
        self._folder, namespace = folder, f"test-{secrets.token_hex(4)}"
        self._target = [f"--kubeconfig={api.kubeconfig}", f"--namespace={namespace}"]
        self.kubectl("create", "namespace", namespace)
        policy = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.kubectl("label", "namespace", namespace, *policy)
        self.node = Node(api, namespace, folder)

    def kubectl(self, *words, **options):
        cache = f"--cache-dir={self._folder / 'kubectl'}"
        return run("kubectl", *self._target, cache, "--warnings-as-errors", *words, **options)

    def helm(self, *words, values=None, **options):
        flags = ["--values=-"] if values else []
        return run("helm", *self._target, *words, *flags, input=json.dumps(values), **options)

    def admit(self, *flags, values=None):
        """Return the rendered objects by kind and name, after a server-side dry run."""
        manifest = self.helm("template", "a", CHART, IMAGE, *flags, values=values)
        dry_run = ["--dry-run=server", "--validate=strict", "--output=json", "--filename=-"]
        objects = json.loads(self.kubectl("apply", *dry_run, input=manifest))["items"]
        return {(item["kind"], item["metadata"]["name"]): item for item in objects}

    def add_claim(self, name):
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
        self.kubectl("create", "--filename=-", input=json.dumps(claim | {"spec": spec}))
        (self.node.claims / name).mkdir()
        return self.node.claims / name

    def jobs(self):
        jobs = json.loads(self.kubectl("get", "jobs", "--output=json"))["items"]
        return {job["metadata"]["name"]: job for job in jobs}

    def outcomes(self):
        return {
            name: condition["type"]
            for name, job in self.jobs().items()
            for condition in job["status"].get("conditions", [])
            if condition["type"] in ("Complete", "Failed")
        }

    def wait_for_outcomes(self, count):
        self.node.wait_until(lambda: len(self.outcomes()) == count, "the Jobs have ended")
        return self.outcomes()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("control-plane")) as api:
        yield api


@pytest.fixture
def cluster(api, tmp_path):
    cluster = Cluster(api, tmp_path)
    with cluster.node:
        yield cluster


def container_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def test_a_gpu_job_with_every_setting_is_admitted(cluster):
    placement = {
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "resources": {"limits": {"memory": "64Gi"}},
        "nodeSelector": {"pool": "1"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "priorityClassName": "high",
        "podLabels": {"sidecar.istio.io/inject": "false"},
        "podAnnotations": {"note": "a: b"},
    }
    values = {
        "job": "task: classify",
        "imagePullSecrets": [{"name": "registry"}],
        "code": {"volume": {"persistentVolumeClaim": {"claimName": "code"}}},
        "data": {"volume": {"persistentVolumeClaim": {"claimName": "data"}}},
        "out": {"size": "1Ti", "storageClass": "fast"},
        "coordinator": placement,
        "shards": placement | {"count": 4},
        "workers": placement | {"count": 16, "gpus": 8, "runtimeClassName": "nvidia"},
        "tls": {"existingSecret": "tls"},
        "serviceAccountName": "trainer",
        "user": 1_234_567_890,
    }
    objects = cluster.admit(values=values)
    worker = container_of(objects["Job", "a-worker"])
    assert worker["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": "8"}
    assert "--gpus=all" in worker["args"]
    (tls,) = (
        volume["secret"]
        for volume in objects["Job", "a-worker"]["spec"]["template"]["spec"]["volumes"]
        if "secret" in volume
    )
    assert [item["key"] for item in tls["items"]] == ["ca.crt"]
    assert objects["Job", "a-shard"]["spec"]["completions"] == 3
    assert objects["Job", "a-worker"]["spec"]["template"]["spec"]["runtimeClassName"] == "nvidia"
    coordinator = objects["Job", "a-coordinator"]["spec"]["template"]["metadata"]
    assert coordinator["labels"]["sidecar.istio.io/inject"] == "false"
    assert {"note", "prometheus.io/port"} <= coordinator["annotations"].keys()
    rules = objects["NetworkPolicy", "a"]["spec"]["ingress"]
    assert [port["port"] for rule in rules for port in rule["ports"]] == [7100, 7102]


def test_the_cluster_may_choose_the_user_and_the_kind_of_gpu(cluster):
    values = {"job": "task: classify", "user": None, "group": None}
    objects = cluster.admit("--set=workers.gpuResource=nvidia.com/mig-3g.40gb", values=values)
    limits = container_of(objects["Job", "a-worker"])["resources"]["limits"]
    assert limits == {"nvidia.com/mig-3g.40gb": "1"}
    security = objects["Job", "a-coordinator"]["spec"]["template"]["spec"]["securityContext"]
    assert security.keys() == {"runAsNonRoot", "seccompProfile"}


def test_there_is_a_shard_for_each_worker_and_an_upgrade_keeps_them(cluster):
    cluster.node.room_for_workers = 0
    cluster.helm("install", "a", CHART, IMAGE, "--set=job=task: classify,workers.count=3")
    cluster.helm("upgrade", "a", CHART, "--reuse-values", "--set=workers.count=5")
    jobs = cluster.jobs()
    assert "--shards=3" in container_of(jobs["a-coordinator"])["args"]
    assert [jobs[name]["spec"]["completions"] for name in ("a-shard", "a-worker")] == [2, 5]
    servers = [jobs[name]["spec"]["template"] for name in ("a-coordinator", "a-shard")]
    for pod in servers:
        (spread,) = pod["spec"]["topologySpreadConstraints"]
        (roles,) = spread["labelSelector"]["matchExpressions"]
        for other in servers:
            labels = other["metadata"]["labels"]
            assert spread["labelSelector"]["matchLabels"].items() <= labels.items()
            assert labels[roles["key"]] in roles["values"]


def test_the_users_text_stays_text(cluster, tmp_path):
    text = '\ufeff---\r\ntask: "{{ .Values }}"\r\n\t# é \u0085 \U0001f600 $(HOME) \\n\n\n'
    (tmp_path / "job.yaml").write_bytes(text.encode())
    override = "args.prompt=$(GRADSUM_TOKEN), $$5: 'a' \"b\" # {c}\nyes"
    values = {"overrides": [override], "workers": {"args": ["--bucket-size", 4194304]}}
    objects = cluster.admit(f"--set-file=job={tmp_path / 'job.yaml'}", values=values)
    assert objects["ConfigMap", "a-job"]["data"]["job.yaml"] == text
    words = container_of(objects["Job", "a-coordinator"])["args"]
    assert override in [expand(word, {"GRADSUM_TOKEN": "leaked"}) for word in words]
    assert container_of(objects["Job", "a-worker"])["args"][-2:] == ["--bucket-size", "4194304"]
    assert ("Job", "a-shard") not in objects


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--set=image=", "name the image"),
        ("--set=job=", "--set-file job="),
        ("--set=job=job.yaml", "--set-file job="),
        ("--set=worker.count=2", "worker"),
        ("--set=workers.count=0", "count"),
        ("--set=workers.min=3", "never start"),
        ("--set=user=0", "user"),
        ("--set=tls.mutual=true", "tls.existingSecret"),
        ("--set=code.volume.persistentVolumeClaim.claimName=code", "not both"),
        ("--set=overrides={--insecure}", "overrides"),
    ],
)
def test_a_mistake_in_the_values_is_named(flag, named):
    flags = [f"--values={EXAMPLE}", IMAGE, flag]
    assert named in run("helm", "template", "a", CHART, *flags, succeeds=False)


def test_the_example_trains_and_leaves_no_pod_running_or_pending(cluster):
    cluster.node.room_for_workers = 2
    flags = [f"--values={EXAMPLE}", IMAGE, "--set=lingerSeconds=1,workers.count=3"]
    cluster.helm("install", "line", CHART, *flags)
    assert set(cluster.wait_for_outcomes(3).values()) == {"Complete"}
    assert {pod["status"]["phase"] for pod in cluster.node.get("pods")["items"]} == {"Succeeded"}
    model = load_file(cluster.node.claims / "line-out/line/model.safetensors")
    assert (model["weight"].item(), model["bias"].item()) == pytest.approx((3, 2), abs=1e-3)

    token = cluster.node.get("secrets", "line-token")["data"]
    cluster.helm("uninstall", "line", "--cascade=foreground", "--wait")
    assert not cluster.node.get("pods")["items"]
    claim = cluster.node.get("persistentvolumeclaims", "line-out")
    assert "deletionTimestamp" not in claim["metadata"]
    cluster.helm("install", "line", CHART, *flags, "--set=overrides={epochs=6}")
    assert cluster.node.get("secrets", "line-token")["data"] == token
    assert set(cluster.wait_for_outcomes(3).values()) == {"Complete"}
    last = [pod for pod in cluster.node.pods.values() if pod.role == "coordinator"][-1]
    assert "resuming from" in last.log


def test_a_mistake_in_the_task_fails_every_job_without_a_retry(cluster):
    flags = [f"--values={EXAMPLE}", IMAGE, "--set=overrides={task=line.py:Missing}"]
    node = cluster.node
    # A shard hears of the failure only if it has joined by then.
    node.room_for_workers = 0
    cluster.helm("install", "a", CHART, *flags, "--set=workers.count=1,workers.min=1")
    node.wait_until(
        lambda: any(" joined" in pod.log for pod in node.running("coordinator")), "the shard joins"
    )
    node.room_for_workers = 1
    assert set(cluster.wait_for_outcomes(3).values()) == {"Failed"}
    assert [pod.exit_code for pod in cluster.node.pods.values()] == [2, 2, 2]


def add_certificate(cluster, folder):
    key, certificate = folder / "tls.key", folder / "tls.crt"
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=gradsum"],
        *("-addext", "subjectAltName=DNS:gradsum", "-keyout", key, "-out", certificate),
    )
    files = [f"--from-file={file}" for file in (key, certificate, f"ca.crt={certificate}")]
    cluster.kubectl("create", "secret", "generic", "tls", *files)


def test_scaling_deleted_pods_and_a_crash_leave_the_one_device_result(cluster, tmp_path):
    node = cluster.node
    shutil.copy(TASKS / "watched.py", cluster.add_claim("code"))
    brake = cluster.add_claim("data") / "brake"
    brake.touch()
    add_certificate(cluster, tmp_path)
    job = Job(tmp_path, "watched.py:Watched", **settings("/data/brake"))
    job.out = node.claims / "a-out/a"
    values = {
        "overrides": ["task=watched.py:Watched", "checkpoint.every_steps=20"],
        "code": {"volume": {"persistentVolumeClaim": {"claimName": "code"}}},
        "data": {"volume": {"persistentVolumeClaim": {"claimName": "data"}}},
        "shards": {"count": 2},
        "workers": {"gpus": 0, "cpus": 2, "args": ["--threads=1"]},
        "tls": {"existingSecret": "tls", "mutual": True},
        # Deleted pods must not use it up.
        "retries": 1,
        "lingerSeconds": 1,
    }
    notes = cluster.helm("install", "a", CHART, IMAGE, f"--set-file=job={job.file}", values=values)
    ask = shlex.split(re.search(r" -- (gradsum status .*)", notes)[1])

    def wait_for_training(workers):
        def is_training():
            coordinators = node.running("coordinator")
            if not (coordinators and "listening on" in coordinators[0].log):
                return False
            status = json.loads(node.execute(coordinators[0], *ask, "--json"))
            busy = [worker for worker in status["workers"] if worker["devices"][0]["samples"]]
            return status["state"] == "training" and len(busy) == workers

        node.wait_until(is_training, f"{workers} workers are training")

    def replace(role, stop):
        old = node.running(role)[0]
        stop(old)
        node.wait_until(lambda: old.exit_code is not None, f"the {role} has ended")
        wait_for_training(workers=2)

    def delete(pod):
        cluster.kubectl("delete", "pod", pod.name, "--wait=false")

    wait_for_training(workers=1)
    for pod in node.running("coordinator") + node.running("shard"):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert node.probe(pod, probe) == "SERVING"
    metrics = f"http://{node.running('coordinator')[0].address}:7102/metrics"
    assert "gradsum_workers 1" in node.reach("curl", "--noproxy", "*", "--silent", metrics)

    # The new worker gets in only if the upgrade has kept the token.
    cluster.helm("upgrade", "a", CHART, "--reuse-values", "--set=workers.count=2")
    wait_for_training(workers=2)
    replace("worker", delete)
    replace("coordinator", delete)
    replace("shard", delete)
    replace("shard", lambda pod: pod.signal(signal.SIGKILL))
    cluster.helm("upgrade", "a", CHART, "--reuse-values", "--set=workers.count=1")
    wait_for_training(workers=1)

    brake.unlink()
    assert set(cluster.wait_for_outcomes(3).values()) == {"Complete"}
    assert node.exit_codes("coordinator") == [3, 0]
    assert node.exit_codes("shard") == [3, 128 + signal.SIGKILL, 0]
    assert sorted(node.exit_codes("worker")) == [0, 3, 3]
    assert_equals_plain_loop(job)
