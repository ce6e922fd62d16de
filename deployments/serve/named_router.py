"""Makes Serve send each call to the replica that it names. `cluster.routing` chooses that replica."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from deployments.serve import router_hooks


class NamedRouter(RequestRouter):
    """Routes by a call's `replica` keyword argument. A call without one may go to any replica."""

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        running_names = {_name_of(replica) for replica in replicas}

        # Serve leaves out a replica that drains, but the ingress must still be able to reach it.
        draining = []
        for replica in self.curr_replicas.values():
            name = _name_of(replica)
            if name not in running_names and name in router_hooks.connected_replicas:
                draining.append(replica)
        super().update_replicas(replicas + draining)

        if router_hooks.on_replicas_changed is not None:
            router_hooks.on_replicas_changed(self._deployment_id.name, running_names)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns groups of replicas in order of preference. There is only ever one group."""
        if pending_request is None or "replica" not in pending_request.kwargs:
            return [candidate_replicas]

        # Without a backoff, Serve retries in a busy loop if the replica has gone.
        pending_request.routing_context.should_backoff = True
        name = pending_request.kwargs["replica"]
        matches = [replica for replica in candidate_replicas if _name_of(replica) == name]
        return [matches]


def _name_of(replica: RunningReplica) -> str:
    return str(replica.replica_id.unique_id)
