"""The port is held from the moment that it is chosen until the server stops."""

import socket

import pytest

from deployments.address import reserve_address
from engine.core.errors import HeadraceError


def test_a_reserved_port_is_closed_to_clients_and_to_other_servers_until_the_block_ends():
    with reserve_address(None, 0) as address:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(address)
        with pytest.raises(HeadraceError, match="Change --host or --port"), reserve_address(*address):
            pass
    with reserve_address(*address) as again:
        assert again == address


def test_serve_can_listen_on_a_reserved_port_that_another_program_has_just_left():
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        address = earlier.getsockname()
        with socket.create_connection(address):
            # The side that closes first stays on the port for a minute.
            earlier.accept()[0].close()

    with (
        reserve_address(*address),
        socket.create_server(address, reuse_port=True) as proxy,
        socket.create_connection(address) as client,
        proxy.accept()[0] as connection,
    ):
        assert connection.getpeername() == client.getsockname()
