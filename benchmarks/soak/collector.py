"""A broken OTLP endpoint, which never accepts a span."""

import socket
from contextlib import suppress


class DeadCollector:
    """Refuses connections until `stall` is called. Its port stays bound, so nothing else can take it."""

    def __init__(self) -> None:
        self._socket = socket.socket()
        self._socket.bind(("127.0.0.1", 0))
        self._socket.setblocking(False)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def stall(self) -> None:
        """Lets the kernel accept connections, which then get no response."""
        self._socket.listen(socket.SOMAXCONN)

    def count_connections(self) -> int:
        """Closes the connections that have been left waiting, and returns their number."""
        count = 0
        with suppress(BlockingIOError):
            while True:
                connection, _ = self._socket.accept()
                connection.close()
                count += 1
        return count

    def close(self) -> None:
        self._socket.close()
