"""An S3 server on loopback, and a proxy that makes it fail.

with s3_server() as environment:
    subprocess.run(["engine", "train", "config.yaml", f"work_dir=s3://{BUCKET}/runs"], env=os.environ | environment)
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BUCKET = "runs"
KEY, SECRET = (f"dummy-{each}" for each in ("key-id", "secret-key"))
"""Not spelled out, since a run may keep a copy of this file, and tests search runs for the keys."""
WEED = os.environ.get("WEED") or shutil.which("weed")
"""SeaweedFS. moto stands in for it, but checks no key, and its conditional writes are not atomic."""


def variables(endpoint):
    """None of the developer's own keys, files or servers is used, and no metadata service is asked."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def client(environment):
    import boto3
    from botocore.config import Config

    session = boto3.Session(KEY, SECRET, region_name="us-east-1")
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    return session.client("s3", endpoint_url=environment["AWS_ENDPOINT_URL"], config=config)


@contextmanager
def s3_server(within=None, priority=0):
    """Gives the environment variables with which a process reaches `s3://runs`. Set TRAINRIG_CACHE too."""
    assert WEED or not os.environ.get("REQUIRE_WEED"), "there is no weed"
    with tempfile.TemporaryDirectory(dir=within) as folder, open(Path(folder, "log"), "w") as log:
        port, *others = _free_ports(8)
        command = (
            _weed(folder, port, others) if WEED else [sys.executable, "-m", "moto.server", f"-p{port}", "-H127.0.0.1"]
        )
        server = subprocess.Popen(
            ["nice", f"-n{priority}", *command], cwd=folder, stdout=log, stderr=log, stdin=subprocess.DEVNULL
        )
        try:
            environment = variables(f"http://127.0.0.1:{port}")
            _make_bucket(client(environment), server, Path(log.name))
            yield environment
        finally:
            server.kill()
            server.wait()
            for each in others:
                for name in ("master", "volume", "filer", "s3"):
                    Path(f"/tmp/seaweedfs-{name}-grpc-{each}.sock").unlink(missing_ok=True)


def _weed(folder, port, others):
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        "s3.port.grpc",
        *(f"{each}.port{kind}" for each in ("master", "volume", "filer") for kind in ("", ".grpc")),
    ]
    return [
        *(WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=s3.json", f"-s3.port={port}", "-s3.port.iceberg=0", "-volume.max=100"),
        *("-master.volumeSizeLimitMB=30000", "-volume.minFreeSpace=0"),
        *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
        *(f"-{name}={each}" for name, each in zip(names, others, strict=True)),
    ]


def _free_ports(count):
    with ExitStack() as opened:
        sockets = [opened.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def _make_bucket(s3, server, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            s3.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            for name in "ab":  # SeaweedFS takes one write at once, and holds the next up while it warms up.
                s3.put_object(Bucket=BUCKET, Key=f"ready/{name}", Body=b"yes")
            return
        time.sleep(0.2)
    raise RuntimeError(f"The S3 server has not started:\n{log.read_text()[-3000:]}")


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, "down", "lose reply", "drop conditions", or a status and a body."""

    daemon_threads = True

    def __init__(self, environment):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        self.environment = variables(f"http://127.0.0.1:{self.server_port}")
        self.fault, self.requests = lambda method, path: None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed."""


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        body, headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), dict(self.headers)
        self.server.requests.append((self.command, self.path))
        if (fault := self.server.fault(self.command, self.path)) == "down":
            return
        if isinstance(fault, tuple):
            return self.reply(fault[0], [("Content-Length", len(fault[1]))], fault[1])
        if fault == "drop conditions":
            return self.reply(200, [("Content-Length", 0), ("ETag", '"same"')], b"")
        connection = http.client.HTTPConnection(self.server.target)
        connection.request(self.command, self.path, body, headers)
        answer = connection.getresponse()
        data = answer.read()
        connection.close()
        if fault == "lose reply":  # As a gateway does whose server has taken too long. A client then tries again.
            return self.reply(504, [("Content-Length", 0)], b"")
        self.reply(answer.status, answer.getheaders(), data)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
