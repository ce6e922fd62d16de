"""Reaches one engine replica through Serve's handles."""

from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any, cast

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from cluster.protocol import Command, Report
from engine.core.errors import GenerationError
from engine.scheduling.pinned_blocks import KVPayload


class ServeReplicaHandle:
    """A `cluster.protocol.ReplicaHandle`."""

    def __init__(self, engine: DeploymentHandle[Any], name: str) -> None:
        self._name = name
        # By value means gRPC, whose streams end with their caller. An actor's would outlive a dead ingress,
        # and keep the replica from draining. The default comes from whichever process bound the handle.
        self._reports = engine.options(method_name="reports", stream=True, _by_reference=False)
        self._send = engine.options(method_name="send", _by_reference=False)
        # By reference, a parcel goes from replica to replica through Ray's object store.
        self._read = engine.options(method_name="read", _by_reference=True)
        self._write = engine.options(method_name="write", _by_reference=True)

    async def reports(self, feed_id: str) -> AsyncGenerator[Report, None]:
        with _calling(self._call(self._reports, feed_id)) as response:
            async for report in response:
                yield report

    async def send(self, feed_id: str, commands: list[Command]) -> None:
        with _calling(self._call(self._send, feed_id, commands)) as response:
            await response

    def read(self, lease_id: str, hashes: Sequence[bytes]) -> Awaitable[KVPayload]:
        return cast(Awaitable[KVPayload], self._call(self._read, lease_id, hashes))

    async def write(self, lease_id: str, parcel: Awaitable[KVPayload]) -> None:
        with _calling(parcel), _calling(self._call(self._write, lease_id, parcel)) as response:
            await response

    def _call(self, method: DeploymentHandle[Any], *arguments: object) -> Any:
        """In an empty context, or the call would inherit the id of the HTTP request that led to it.

        Serve would cancel it along with that request. And Serve's router tells waiting calls apart by that
        id: given two with one, it spins or swaps replicas.
        """
        return Context().run(method.remote, *arguments, replica=self._name)


@contextmanager
def _calling(response: Any) -> Iterator[Any]:
    try:
        yield response
    except (RayError, RayServeException) as error:
        cause = str(error.cause) if isinstance(error, RayTaskError) else "the replica's process died"
        raise GenerationError(cause) from error
    except BaseException:
        response.cancel()  # leaving a stream does not stop it
        raise
