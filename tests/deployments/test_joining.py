"""Clusters that someone else started: `--address` on a head and two workers, and a Serve config."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

from cluster import limits
from deployments.local_ray import PROXY_CALLBACK_VARIABLE
from tests.support.http import Stream, fetch, is_up, metric_by, wait_until
from tests.support.ray_nodes import ADDRESS, kill_node, ray_nodes
from tests.support.server import Server, session_processes

pytestmark = pytest.mark.slow


def hosts_the_ingress(node):
    for process in session_processes(node.pid):
        with suppress(psutil.Error):
            if "headrace:ingress" in " ".join(process.cmdline()):
                return True
    return False


def test_replicas_spread_over_the_nodes_survive_the_loss_of_one_and_leave_the_cluster_clean(
    tiny_chat, tmp_path
):
    with ray_nodes() as cluster:
        cluster.start("--num-cpus", "0", "--include-dashboard", "false")
        workers = [cluster.start("--num-cpus", "1") for _ in range(2)]
        flags = ("--address", ADDRESS, "--replicas", 2, "--device", "cpu")
        with Server(tmp_path, tiny_chat, *flags, **cluster.variables) as server:
            url = server.wait_for_url()
            wait_until(lambda: len(metric_by(url, "passes_total")) == 2)
            nodes = {server.replica_process(name).ppid() for name in metric_by(url, "passes_total")}
            assert len(nodes) == 2
            assert fetch(f"{url}/health", headers={"X-Padding": "a" * limits.MAX_HEADER_BYTES})[0] == 431

            def streams():
                return [Stream(url, prompt=[9 + n] * 40, seed=n, max_tokens=300) for n in range(4)]

            expected = [stream.result() for stream in streams()]
            assert len(metric_by(url, "request_success_total")) == 2

            (second := tmp_path / "second").mkdir()
            with Server(second, tiny_chat, *flags, **cluster.variables) as rival:
                assert rival.process.wait(120) == 1 and "already runs an application" in rival.output

            with Server(
                second, tiny_chat, *flags, **cluster.variables | {"RAY_AUTH_TOKEN": "0" * 64}
            ) as rival:
                assert rival.process.wait(120) == 1 and "Error: Cannot join" in rival.output

            # Ray chooses the ingress's node, and no reply survives the loss of its connection.
            (worker,) = [node for node in workers if not hosts_the_ingress(node)]
            disturbed = streams()
            wait_until(lambda: all(stream.tokens for stream in disturbed))
            kill_node(worker)
            assert [stream.result() for stream in disturbed] == expected

            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(120) == 0
        assert not is_up(f"{url}/-/healthz") and cluster.nodes[0].poll() is None


def test_a_proxy_that_faces_the_network_without_the_limits_is_refused(tiny_chat):
    arguments = {"model": str(tiny_chat), "device": "cpu", "api_key": "a-key"}
    application = {"name": "headrace", "import_path": "headrace:build_app", "args": arguments}
    with ray_nodes() as cluster:
        cluster.start("--num-cpus", "2")
        cluster.serve_api({"http_options": {"host": "0.0.0.0"}, "applications": [application]})

        def status():
            return cluster.serve_api()["applications"]["headrace"]

        wait_until(lambda: status()["status"] in ("RUNNING", "DEPLOY_FAILED"), timeout_s=300)
        refused = status()
    assert refused["status"] == "DEPLOY_FAILED" and PROXY_CALLBACK_VARIABLE in json.dumps(refused)
