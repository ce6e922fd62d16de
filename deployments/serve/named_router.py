"""Has Serve send each call to the replica that it names. `cluster.routing` does the choosing."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from deployments.serve import roster


class NamedRouter(RequestRouter):
    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        names = set(map(_name, replicas))
        known = self.curr_replicas.values()
        draining = [each for each in known if _name(each) not in names and _name(each) in roster.linked]
        super().update_replicas(replicas + draining)
        roster.on_change(self._deployment_id.name, names)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None or "replica" not in pending_request.kwargs:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve spins when the replica has gone
        return [[each for each in candidate_replicas if _name(each) == pending_request.kwargs["replica"]]]


def _name(replica: RunningReplica) -> str:
    return str(replica.replica_id.unique_id)
