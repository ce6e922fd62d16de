"""A real kube-apiserver on loopback, with KubeRay's CRD and no controllers."""

import lzma
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.http import wait_until
from tests.support.programs import free_ports, require, running

CRD = Path(__file__).parents[1] / "data/ray.io_rayservices.yaml.xz"


@contextmanager
def api_server(folder):
    """Yields `kubectl(*arguments, text=None)`, which returns the finished process."""
    require("kube-apiserver", "etcd", "kubectl", "openssl")
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text("test-token,admin,1,system:masters\n")
    (folder / "config").touch()

    def kubectl(*arguments, text=None):
        access = [f"--server=https://127.0.0.1:{port}", "--token=test-token", "--insecure-skip-tls-verify"]
        private = [f"--kubeconfig={folder / 'config'}", f"--cache-dir={folder / 'cache'}"]
        command = ["kubectl", *access, *private, *map(str, arguments)]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    etcd = (
        *("etcd", f"--data-dir={folder / 'etcd'}", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    )
    server = (
        *("kube-apiserver", f"--etcd-servers={clients}", f"--secure-port={port}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        f"--token-auth-file={tokens}",
    )
    with running(folder / "etcd.log", *etcd), running(folder / "server.log", *server):
        wait_until(lambda: kubectl("get", "--raw", "/readyz").returncode == 0, timeout_s=120)
        crd = lzma.decompress(CRD.read_bytes()).decode()
        assert kubectl("apply", "--server-side", "-f", "-", text=crd).returncode == 0
        wait_until(lambda: kubectl("get", "rayservices").returncode == 0)
        yield kubectl
