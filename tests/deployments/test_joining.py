"""`--address`, on a cluster of two nodes."""

import signal

from tests.support.http import Stream, is_up, metric_by, wait_until
from tests.support.ray_nodes import ADDRESS, kill_node, ray_nodes
from tests.support.server import Server


def test_replicas_spread_over_the_nodes_survive_the_loss_of_one_and_leave_the_cluster_clean(
    tiny_chat, tmp_path
):
    with ray_nodes() as cluster:
        cluster.start("--num-cpus", "1", "--include-dashboard", "false")
        worker = cluster.start("--num-cpus", "1")
        flags = ("--address", ADDRESS, "--replicas", 2, "--device", "cpu")
        with Server(tmp_path, tiny_chat, *flags, **cluster.variables) as server:
            url = server.wait_for_url()
            wait_until(lambda: len(metric_by(url, "passes_total")) == 2)
            nodes = {server.replica_process(name).ppid() for name in metric_by(url, "passes_total")}
            assert len(nodes) == 2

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

            disturbed = streams()
            wait_until(lambda: all(stream.tokens for stream in disturbed))
            kill_node(worker)
            assert [stream.result() for stream in disturbed] == expected

            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(120) == 0
        assert not is_up(f"{url}/-/healthz") and cluster.nodes[0].poll() is None
