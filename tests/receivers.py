"""Receivers on loopback: HTTP, SMTP, and the real Prometheus, Alertmanager and Pushgateway."""

import email
import email.policy
import json
import socketserver
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import yaml

from tests.live import ROOT, free_port, get, require, until

RULES = ROOT / "deploy/prometheus/alerts.yml"
ROUTES = ROOT / "deploy/alertmanager/alertmanager.yml"
Request = namedtuple("Request", "method path headers body")


class _Serving:
    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Receiver(_Serving, ThreadingHTTPServer):
    """Gives the statuses in `answers` first, and then `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Http)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.answers, self.status, self.location = [], 200, None
        self.retry_after = None
        self.requests, self.accepted = [], []

    def bodies(self):
        return [json.loads(request.body) for request in self.accepted]


class _Http(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = Request(
            self.command, self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0))
        )
        status = server.answers.pop(0) if server.answers else server.status
        server.requests.append(request)
        if status == 200:
            server.accepted.append(request)
        self.send_response(status)
        if server.location:
            self.send_header("Location", server.location)
        if server.retry_after:
            self.send_header("Retry-After", server.retry_after)
        self.end_headers()
        self.wfile.write(b"ok")

    do_GET = do_PUT = do_DELETE = do_POST

    def log_message(self, *_):
        pass


class Mailbox(_Serving, socketserver.ThreadingTCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)
        self.port, self.recipients, self.mails = self.server_address[1], [], []


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"RCPT"):
                self.server.recipients.append(line.decode().partition(":")[2].strip("<>\r\n"))
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(email.message_from_bytes(content, policy=email.policy.default))
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


class _Service:
    def __init__(self, lab, program, *flags):
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.process = lab.start([require(program), f"--web.listen-address={self.address}", *flags])
        until(lambda: get(f"{self.url}/-/ready"))


class RealPushgateway(_Service):
    def __init__(self, lab):
        super().__init__(lab, "prometheus-pushgateway", "--persistence.file=")

    def groups(self):
        return json.loads(get(f"{self.url}/api/v1/metrics"))["data"]


class RealAlertmanager(_Service):
    """With the shipped example's routes, but short waits and `receiver` in the place of its webhooks."""

    def __init__(self, lab, receiver):
        config = yaml.safe_load(ROUTES.read_text().replace("http://127.0.0.1:5001", receiver.url))
        config["route"] |= {"group_wait": "200ms", "group_interval": "200ms"}
        config["route"]["routes"][0]["group_wait"] = "2s"
        path = lab.folder / "alertmanager.yml"
        path.write_text(json.dumps(config))
        flags = f"--config.file={path}", f"--storage.path={lab.folder / 'alertmanager'}", "--cluster.listen-address="
        super().__init__(lab, "prometheus-alertmanager", *flags)

    def alerts(self):
        """Those that are firing, muted or not."""
        return json.loads(get(f"{self.url}/api/v2/alerts"))


class RealPrometheus(_Service):
    """With the shipped rules."""

    def __init__(self, lab, targets, alertmanager=None):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [
                {"job_name": "training", "honor_labels": True, "static_configs": [{"targets": targets}]}
            ],
        }
        if alertmanager:
            config["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [alertmanager.address]}]}]}
        path = lab.folder / "prometheus.yml"
        path.write_text(json.dumps(config))
        super().__init__(lab, "prometheus", f"--config.file={path}", f"--storage.tsdb.path={lab.folder / 'tsdb'}")

    def query(self, expr):
        return json.loads(get(f"{self.url}/api/v1/query?{urlencode({'query': expr})}"))["data"]["result"]

    def firing(self):
        return [series["metric"] for series in self.query('ALERTS{alertstate="firing"}')]
