"""A real etcd, kube-apiserver and kube-controller-manager on loopback."""

import contextlib
import http.client
import json
import secrets
import ssl

from processes import DEADLINE_SECONDS, wait_until
from programs import daemon, free_ports, run


class Api:
    def __init__(self, port, certificate, token, kubeconfig):
        self._port, self._token, self.kubeconfig = port, token, kubeconfig
        self._tls = ssl.create_default_context(cafile=certificate)

    def call(self, method, path, body=None):
        """Return the reply, or None if there is no such object."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self._port, context=self._tls, timeout=DEADLINE_SECONDS
        )
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read()
        if reply.status == 404:
            return None
        assert reply.status < 300, text
        return json.loads(text)

    def is_ready(self):
        with contextlib.suppress(OSError, AssertionError):
            return self.call("GET", "/api/v1/namespaces/default") is not None
        return False


@contextlib.contextmanager
def control_plane(folder):
    port, etcd_port, peer_port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    key, certificate, token = folder / "key.pem", folder / "cert.pem", secrets.token_hex()
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=apiserver"],
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
    )
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
    kubeconfig = folder / "kubeconfig"
    kubeconfig.touch(0o600)
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(json.dumps(config))

    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            return stack.enter_context(daemon(folder / f"{program}.log", program, *flags))

        start(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        apiserver = start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            # It refuses a loopback address unless it publishes no endpoint for itself.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer=https://127.0.0.1:{port}",
            "--service-cluster-ip-range=10.78.0.0/24",
        )
        api = Api(port, certificate, token, kubeconfig)
        wait_until(lambda: api.is_ready() or apiserver.poll() is not None, "kube-apiserver is up")
        assert api.is_ready(), (folder / "kube-apiserver.log").read_text()[-4000:]
        start(
            "kube-controller-manager",
            f"--kubeconfig={kubeconfig}",
            "--controllers=job,garbagecollector,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield api
