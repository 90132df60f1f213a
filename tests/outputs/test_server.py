import json
import os
import socket
import subprocess
import urllib.error
from email.message import Message

import pytest

from sidecar.outputs import server as server_module
from sidecar.outputs.server import MAX_CONNECTIONS, Scrapers, Server
from sidecar.settings import DEFAULT_PORT
from tests.live import free_port, get
from tests.replay import Replay


def serve(listen="127.0.0.1:0", expose_status=False):
    replay = Replay()
    replay.print("step 7 loss nan")
    return Server(listen, expose_status, replay.engine.history, replay.engine.snapshot())


def port_of(server):
    return int(server.url.rstrip("/").rpartition(":")[2])


def connect(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), timeout=30)


def test_the_four_routes_answer():
    url = serve().url
    assert json.loads(get(url + "status"))["root_cause"]["step"] == 7
    assert 'sidecar_training_step{run="test"} 7' in get(url + "metrics?x=1")
    assert get(url + "healthz") == "ok\n"
    assert "<svg" in get(url)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(url + "other")


@pytest.mark.parametrize("route", ["", "status"])
def test_beyond_loopback_log_text_needs_asking_for(route):
    closed, opened = (f"http://127.0.0.1:{port_of(serve('0.0.0.0:0', expose))}/" for expose in (False, True))
    assert "sidecar_incident_active" in get(closed + "metrics")
    assert "nan_loss" in get(opened + route)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(closed + route)


def test_a_web_page_that_points_its_own_name_at_loopback_gets_no_log_text():
    with connect(serve()) as client:
        client.sendall(b"GET /status HTTP/1.1\r\nHost: example.org\r\n\r\n")
        assert b" 403 " in client.recv(100)


def status_for(user, host, server, route):
    """The HTTP status that a process of that user gets."""
    script = 'exec 3<>/dev/tcp/$0/$1; printf "GET $2 HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n" >&3; head -n 1 <&3'
    answer = subprocess.check_output(["bash", "-c", script, host, str(port_of(server)), route], user=user, cwd="/")
    return int(answer.split()[1])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize(
    ("listen", "host"), [("127.0.0.1:0", "127.0.0.1"), ("127.0.0.1:0", "::ffff:127.0.0.1"), ("[::1]:0", "::1")]
)
def test_on_loopback_log_text_is_for_the_owner_and_root(monkeypatch, listen, host):
    private, exposed = serve(listen), serve(listen, expose_status=True)
    if private.url is None or (":" in host and serve("[::1]:0").url is None):
        pytest.skip("this machine has no IPv6")
    owner, other = 1234, 1235
    monkeypatch.setattr(server_module.os, "geteuid", lambda: owner)
    for route in ("/", "/status"):
        assert [status_for(user, host, private, route) for user in (owner, 0, other)] == [200, 200, 403]
        assert status_for(other, host, exposed, route) == 200
    assert [status_for(other, host, private, route) for route in ("/metrics", "/healthz")] == [200, 200]


def test_a_client_whose_user_cannot_be_told_gets_no_log_text(monkeypatch):
    monkeypatch.setattr(server_module, "peer_user", lambda connection: None)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        get(serve().url + "status")


def test_the_open_routes_hold_no_log_text():
    replay = Replay()
    replay.print("Traceback (most recent call last):\n  File \"/PRIVATE/a.py\", line 1, in f\nKeyError: 'PRIVATE'")
    replay.exit(1)
    url = Server("127.0.0.1:0", False, replay.engine.history, replay.engine.snapshot()).url
    assert ["PRIVATE" in get(url + route) for route in ("status", "metrics", "healthz")] == [True, False, False]


def test_by_default_the_next_free_port_is_taken():
    first, second = port_of(serve(None)), port_of(serve(None))
    assert DEFAULT_PORT <= first < second


def test_a_busy_port_is_reported_and_taken_once_it_is_free(monkeypatch):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        server = serve(f"127.0.0.1:{port}")
    assert f"Cannot listen on 127.0.0.1:{port}" in server.problem()
    monkeypatch.setattr(server_module, "REBIND_SECONDS", 0)
    server.update(Replay().engine.snapshot(), ())
    assert get(server.url + "healthz") == "ok\n"


def test_clients_that_never_finish_their_request_lock_nobody_out():
    server = serve()
    idlers = [connect(server) for _ in range(MAX_CONNECTIONS * 2)]
    assert "sidecar_" in get(server.url + "metrics")
    assert idlers[0].recv(1) == b""
    for idler in idlers:
        idler.close()


def test_a_slow_request_is_cut_off(monkeypatch):
    monkeypatch.setattr(server_module, "REQUEST_SECONDS", 0.05)
    with connect(serve()) as client:
        client.sendall(b"GET /metr")
        assert client.recv(1) == b""


def test_an_oversized_request_is_refused():
    with connect(serve()) as client:
        client.sendall(b"GET /" + b"a" * server_module.MAX_REQUEST_BYTES)
        assert b" 431 " in client.recv(100)


def test_healthz_fails_when_analysis_is_stuck(monkeypatch):
    monkeypatch.setattr(server_module, "STALE_SECONDS", 0)
    with pytest.raises(urllib.error.HTTPError, match="503"):
        get(serve().url + "healthz")


def agent(name):
    headers = Message()
    headers["User-Agent"] = name
    return headers


def test_only_a_prometheus_that_still_comes_is_waited_for():
    scrapers = Scrapers()
    scrapers.served("a", agent("curl/8"), 0, final=False)
    assert not scrapers.expected(1)
    for now in (0, 30):
        scrapers.served("a", agent("Prometheus/3"), now, final=False)
    assert scrapers.expected(100)
    assert not scrapers.expected(130)


def test_each_of_two_prometheuses_gets_its_last_scrape():
    scrapers = Scrapers()
    for address in "ab":
        scrapers.served(address, agent("Prometheus/3"), 0, final=False)
    scrapers.served("a", agent("Prometheus/3"), 5, final=True)
    assert scrapers.expected(6)
    scrapers.served("b", agent("Prometheus/3"), 7, final=True)
    assert not scrapers.expected(8)
