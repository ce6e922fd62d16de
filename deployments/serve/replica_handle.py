"""Calls one engine replica through Serve's handles."""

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
    """Implements `cluster.protocol.ReplicaHandle`."""

    def __init__(self, pool: DeploymentHandle[Any], replica_name: str) -> None:
        self._replica_name = replica_name
        # `_by_reference=False` selects gRPC, whose streams end when their caller dies. An actor's
        # stream would outlive a dead ingress, and keep the replica from draining. The option is
        # always given, because its default comes from whichever process bound the handle.
        self._reports = pool.options(method_name="reports", stream=True, _by_reference=False)
        self._send = pool.options(method_name="send", _by_reference=False)
        # By reference, KV goes from replica to replica through Ray's object store.
        self._read = pool.options(method_name="read", _by_reference=True)
        self._write = pool.options(method_name="write", _by_reference=True)

    async def reports(self, stream_id: str) -> AsyncGenerator[Report, None]:
        response = self._call(self._reports, stream_id)
        with _handling_errors(response):
            async for report in response:
                yield report

    async def send(self, stream_id: str, commands: list[Command]) -> None:
        response = self._call(self._send, stream_id, commands)
        with _handling_errors(response):
            await response

    def read(self, pin_id: str, hashes: Sequence[bytes]) -> Awaitable[KVPayload]:
        response = self._call(self._read, pin_id, hashes)
        return cast(Awaitable[KVPayload], response)

    async def write(self, pin_id: str, payload: Awaitable[KVPayload]) -> None:
        # The payload is the response of a `read`, which must be cancelled along with this call.
        with _handling_errors(payload):
            response = self._call(self._write, pin_id, payload)
            with _handling_errors(response):
                await response

    def _call(self, method: DeploymentHandle[Any], *arguments: object) -> Any:
        """Starts a call in an empty context, so that it does not inherit an HTTP request's id.

        With that id, Serve would cancel the call along with the request. Serve's router also
        tells waiting calls apart by id, and spins or swaps their replicas if two share one.
        """
        return Context().run(method.remote, *arguments, replica=self._replica_name)


@contextmanager
def _handling_errors(response: Any) -> Iterator[None]:
    """Turns Ray's errors into GenerationError, and cancels the call on any other exception."""
    try:
        yield
    except RayTaskError as error:
        raise GenerationError(str(error.cause)) from error
    except (RayError, RayServeException) as error:
        raise GenerationError("the replica's process died") from error
    except BaseException:
        # Serve does not stop a stream just because its reader has left.
        response.cancel()
        raise
