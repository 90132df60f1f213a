import os
import socket

import pytest

from sidecar.system.tcp import peer_user


@pytest.fixture
def ends():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as served,
    ):
        yield client, served


def test_the_user_at_the_other_end_is_known_even_after_it_has_stopped_sending(ends):
    client, served = ends
    assert peer_user(served) == os.geteuid()
    client.shutdown(socket.SHUT_WR)
    assert peer_user(served) == os.geteuid()


def test_a_closed_connection_is_nobodys_though_the_kernel_calls_it_roots(ends):
    client, served = ends
    client.close()
    assert peer_user(served) is None
