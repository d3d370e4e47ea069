"""One writer, and whole files: machines with caches of their own, a real server, and no training."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from s3 import BUCKET, KEY, SECRET, WEED, Proxy, client
from support import wait_until
from trainrig import ConfigError, RunBusy, RunFailed
from trainrig_buckets.mirror import BucketMirror, _reserved

needs_weed = pytest.mark.skipif(not WEED, reason="moto checks no key, and its conditional writes are not atomic")
LAST, MANIFEST = "checkpoints/last.ckpt", "trainrig-manifest.json"


class Machine:
    def __init__(self, url, disk, lease):
        self.mirror = BucketMirror(f"s3://{BUCKET}", {"buckets": {"cache": str(disk), "lease_seconds": lease}}, None)
        self.run = self.mirror.folder / url.rpartition("/")[2] / "t" / "v0"
        self.hold = None

    def write(self, files):
        for name, data in files.items():
            (self.run / name).parent.mkdir(parents=True, exist_ok=True)
            (self.run / ".draft.partial").write_bytes(data)
            (self.run / ".draft.partial").replace(self.run / name)

    def begin(self, files=None):
        assert self.mirror.reserve(self.run)
        self.write({"run.json": b"{}", LAST: b"first"} | (files or {}))
        return self.take()

    def take(self):
        self.hold = self.mirror.hold(self.run)
        return self

    def release(self, may_delete=False):
        hold, self.hold = self.hold, None
        hold.release(may_delete=may_delete)

    def signal(self, number):
        self.hold._worker.process.send_signal(number)

    def read(self, name):
        self.mirror.refresh(self.run / name, has_weights=True)
        return (self.run / name).read_bytes()


@pytest.fixture
def machine(bucket, tmp_path):
    made = []

    def machine(lease=30):
        made.append(Machine(bucket, tmp_path / f"disk{len(made)}", lease))
        return made[-1]

    yield machine
    for each in made:
        if each.hold:
            each.hold._worker.process.kill()


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    with Proxy(s3) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def objects(s3, bucket):
    """What another tool finds in the run."""
    tool, prefix = client(s3), f"{bucket.rpartition('/')[2]}/t/v0/"

    def objects():
        keys = [each["Key"] for each in tool.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", ())]
        return {key.removeprefix(prefix): tool.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}

    return objects


def files_of(objects):
    return {name: objects[entry["object"]] for name, entry in json.loads(objects[MANIFEST])["files"].items()}


def test_files_are_whole_objects_and_a_rename_or_a_copy_is_not_sent_again(proxy, machine, objects):
    large, one = os.urandom(17 * 2**20), machine()
    one.begin({LAST: large, "logs/é #1?.txt": b"odd", "empty": b"", "9\u202fAM\n.png": b"spaced"})
    (one.run / "logs/newest").symlink_to("é #1?.txt")
    (one.run / "outside").symlink_to(__file__)
    proxy.requests.clear()
    os.link(one.run / LAST, one.run / "checkpoints/previous.ckpt")
    one.write({LAST: b"second", "checkpoints/best.ckpt": large})
    one.release()
    assert [path.rpartition("/")[2] for verb, path in proxy.requests if verb == "PUT" and MANIFEST not in path] == [
        "last.ckpt"
    ]
    found = objects()
    assert files_of(found)["checkpoints/previous.ckpt"] == large
    assert len(found) == 1 + len(set(files_of(found).values()))  # Nothing that was replaced is left.
    two = machine()
    assert two.read("checkpoints/best.ckpt") == large
    assert (two.run / "logs/newest").read_bytes() == b"odd"
    assert two.read("9\u202fAM\n.png") == b"spaced"
    assert not os.path.lexists(two.run / "outside")


def test_an_older_checkpoint_stays_in_the_bucket_until_it_is_read_and_can_be_deleted_there(machine, objects):
    old, older = os.urandom(2**20), os.urandom(2**20)
    machine().begin({"checkpoints/a-step1.ckpt": older, "checkpoints/a-step2.ckpt": old}).release()
    two = machine()
    two.mirror.refresh(two.run.parent)
    two.take()
    status = (two.run / "checkpoints/a-step2.ckpt").stat()
    assert (status.st_size, status.st_blocks * 512 < 2**16) == (2**20, True)
    (two.run / "checkpoints/a-step1.ckpt").unlink()
    (two.run / "checkpoints/a-step2.ckpt").rename(two.run / "checkpoints/moved.ckpt")
    two.release()
    assert older not in objects().values()
    assert files_of(objects())["checkpoints/moved.ckpt"] == old == two.read("checkpoints/moved.ckpt")


def test_a_stale_cache_never_wins(machine, objects):
    one, two = machine().begin(), machine()
    one.release()
    two.mirror.refresh(two.run)
    two.take().write({LAST: b"newer"})
    two.release()
    one.write({LAST: b"local", "checkpoints/stray.ckpt": b"never uploaded"})
    one.take().release()
    assert files_of(objects()) == {"run.json": b"{}", LAST: b"newer"}
    assert [each.read_bytes() for each in (one.run / "checkpoints").iterdir()] == [b"newer"]


@needs_weed
def test_of_machines_that_race_for_a_run_one_gets_it(machine):
    def takes(each):
        try:
            return each.take()
        except RunBusy:
            return None

    rivals = [machine(lease=3) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        (winner,) = [
            x for x, won in zip(rivals, threads.map(lambda x: x.mirror.reserve(x.run), rivals), strict=True) if won
        ]
        winner.write({"run.json": b"{}", LAST: b"0"})
        winner.take().release()
        for turn in range(1, 7):
            (winner,) = filter(None, list(threads.map(takes, rivals)))
            assert (winner.run / LAST).read_bytes() == b"%d" % (turn - 1)
            winner.write({LAST: b"%d" % turn})
            winner.release()


@pytest.mark.parametrize("has_successor_ended", [False, True])
def test_a_frozen_writer_that_wakes_after_its_successor_changes_nothing(machine, objects, has_successor_ended):
    one, two = machine(lease=1).begin(), machine()
    one.signal(signal.SIGSTOP)
    one.write({LAST: b"late"})
    two.take().write({LAST: b"successor's"})
    two.release() if has_successor_ended else two.hold.flush(is_patient=True)
    before = objects()
    one.signal(signal.SIGCONT)
    with pytest.raises(RunFailed, match="another process has taken over"):
        one.release()
    assert files_of(after := objects()) == {"run.json": b"{}", LAST: b"successor's"}
    assert after.keys() == before.keys()


KILLED_HOLDER = """
import os, pathlib, sys
from trainrig_buckets.mirror import BucketMirror
mirror = BucketMirror(sys.argv[1], {"buckets": {"lease_seconds": 3000}}, None)
run = mirror.folder / sys.argv[2]
assert mirror.reserve(run)
run.mkdir(parents=True)
(run / "run.json").write_text('{"status": "running"}')
hold = mirror.hold(run)
(run / "run.json").write_text('{"status": "failed"}')  # As the watchdog does, before it kills.
os.kill(os.getpid(), 9)
"""


def test_a_killed_holders_recorded_failure_and_its_release_reach_a_slow_server(proxy, bucket, objects):
    proxy.fault = lambda method, path: time.sleep(0.15 * (method == "PUT"))
    command = [sys.executable, "-c", KILLED_HOLDER, f"s3://{BUCKET}", f"{bucket.rpartition('/')[2]}/t/v0"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    wait_until(lambda: time.sleep(0.3) or json.loads(objects()[MANIFEST])["lease_seconds"] == 0)
    assert json.loads(files_of(objects())["run.json"]) == {"status": "failed"}


def test_a_lost_reply_is_not_taken_for_a_successor(proxy, machine, objects):
    def every_other_swap(verb, path):
        if verb == "PUT" and MANIFEST in path:
            swaps.append(path)
            return "lose reply" if len(swaps) % 3 == 1 else None

    swaps, proxy.fault = [], every_other_swap
    one = machine().begin()
    for turn in range(3):
        one.write({LAST: b"%d" % turn})
        one.hold.flush(is_patient=True)
        assert files_of(objects())[LAST] == b"%d" % turn
    one.release()
    assert json.loads(objects()[MANIFEST])["lease_seconds"] == 0


def test_an_outage_is_borne_and_told_and_then_made_up_for(proxy, machine, objects, caplog, monkeypatch):
    monkeypatch.setattr("trainrig_buckets.mirror._LEASES_OF_WORK_AT_RISK", 2)
    one = machine(lease=1).begin()
    proxy.fault = lambda verb, path: "down"
    one.write({LAST: b"in the outage"})
    assert not one.hold.is_behind
    with pytest.raises(RunFailed, match=r"the newest files have not reached .* it does not answer"):
        one.hold.flush(is_patient=False)
    wait_until(lambda: one.hold.is_behind and "Nothing can be uploaded for now" in caplog.text)
    assert (one.hold.failure, files_of(objects())[LAST]) == (None, b"first")
    proxy.fault = lambda verb, path: None
    wait_until(lambda: "can be reached again" in caplog.text)
    assert (one.hold.is_behind, files_of(objects())[LAST]) == (False, b"in the outage")


def test_a_cache_that_is_deleted_under_its_holder_takes_nothing_from_the_bucket(machine, objects):
    one = machine().begin()
    shutil.rmtree(one.run / "checkpoints")
    with pytest.raises(RunFailed, match="has lost files"):
        one.release()
    assert files_of(objects())[LAST] == b"first"
    one.take()
    shutil.rmtree(one.run)
    one.release(may_delete=True)
    assert objects().keys() == {MANIFEST}


def test_a_request_reaches_the_holder_once(machine, objects):
    one, two = machine(lease=1).begin(), machine()
    two.mirror.refresh(two.run)
    two.mirror.post(two.run / "requests/a.json", b"save")
    wait_until((one.run / "requests/a.json").exists)
    assert (one.run / "requests/a.json").read_bytes() == b"save"
    assert "requests/a.json" not in objects()


def test_a_damaged_object_or_manifest_is_refused(machine, objects, s3, bucket):
    machine().begin({LAST: bytes(5000)}).release()
    manifest, place = json.loads(objects()[MANIFEST]), f"{bucket.rpartition('/')[2]}/t/v0/"
    client(s3).put_object(Bucket=BUCKET, Key=place + manifest["files"][LAST]["object"], Body=b"1" * 5000)
    two = machine()
    for _ in range(2):  # What was downloaded does not count the next time either.
        with pytest.raises(ConfigError, match="fails its checksum"):
            two.read(LAST)
    manifest["files"]["../../elsewhere"] = manifest["files"]["run.json"]
    client(s3).put_object(Bucket=BUCKET, Key=place + MANIFEST, Body=json.dumps(manifest))
    with pytest.raises(ConfigError, match="is damaged"):
        two.read(LAST)


def test_a_server_that_ignores_conditions_is_refused(proxy, machine):
    proxy.fault = lambda verb, path: "drop conditions" if verb == "PUT" else None
    with pytest.raises(ConfigError, match="ignores the conditions"):
        machine().begin()


def test_another_region_is_named_and_the_servers_words_are_not_passed_on(proxy, machine):
    one = machine()
    for status, code, advice in [(400, "AuthorizationHeaderMalformed", "Set AWS_REGION"), (400, "Odd", "Odd")]:
        body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>".encode()
        proxy.fault = lambda verb, path, answer=(status, body): answer
        with pytest.raises(ConfigError, match=advice) as refusal:
            one.mirror.refresh(one.run)
        assert KEY not in str(refusal.value)
    proxy.fault = lambda verb, path: (301, b"")
    with pytest.raises(ConfigError, match="Set AWS_REGION"):
        one.mirror.refresh(one.run)


def test_keys_are_found_in_a_profile(machine, tmp_path, monkeypatch):
    profile = f"[profile team]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    (tmp_path / "aws").write_text(profile)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(ConfigError, match="no key was found"):
        machine().begin()
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    machine().begin().release()
    assert machine().read(LAST) == b"first"


@pytest.mark.parametrize(
    ("scheme", "first", "later"),
    [
        ("gs", ("x-goog-if-generation-match", "0"), ("x-goog-if-generation-match", "1")),
        ("az", ("if-none-match", "*"), ("if-match", '"1"')),
    ],
)
def test_gcs_and_azure_are_sent_the_conditions_that_their_docs_name(scheme, first, later, tmp_path, monkeypatch):
    """The server here only takes notes."""

    class Notes(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            sent.append({name.lower(): value for name, value in self.headers.items()})
            self.send_response(412 if len(sent) == 2 else 200)  # The second tries out the first's condition again.
            for name, value in {"ETag": '"1"', "x-goog-generation": "1", "Content-Length": "0"}.items():
                self.send_header(name, value)
            self.end_headers()

    sent = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Notes) as server, ThreadPoolExecutor(1) as thread:
        here = f"http://127.0.0.1:{server.server_port}"
        variables = {"GOOGLE_BASE_URL": here, "GOOGLE_BEARER_TOKEN": "dummy", "HOME": str(tmp_path)}
        variables |= {name: here.removeprefix("http://") for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP")}
        variables |= {"AZURE_STORAGE_ENDPOINT": here, "AZURE_MSI_ENDPOINT": here, "NO_PROXY": "127.0.0.1"}
        variables |= {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk="}
        for name in [each for each in os.environ if each.startswith(("GOOGLE_", "AZURE_"))]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        thread.submit(server.serve_forever, 0.05)
        mirror = BucketMirror(f"{scheme}://runs", {"buckets": {"cache": str(tmp_path), "lease_seconds": 1}}, None)
        try:
            run = mirror.folder / "t/v0"
            assert mirror.reserve(run)
            wait_until(lambda: len(sent) > 2)
            _reserved.pop(run).process.close()
        finally:
            server.shutdown()
    assert [each in headers.items() for each, headers in zip((first, first, later), sent, strict=False)] == [True] * 3
