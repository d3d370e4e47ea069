"""A relay on loopback that a test cuts and mends, and a stand-in for wandb's server."""

import gzip
import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lightning.pytorch import Callback


class Relay:
    """Passes connections on to a port. In the state `reset` it drops them, and in `hang` it never answers."""

    def __init__(self, port):
        self._port, self._state, self._sockets = port, "up", []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, state):
        self._state, sockets, self._sockets = state, self._sockets, []
        for each in sockets:
            _close(each)

    def close(self):
        _close(self._listener)
        self.set("reset")

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                if self._state == "reset":
                    _close(client)
                elif self._state == "up":
                    self._sockets.append(server := socket.create_connection(("127.0.0.1", self._port)))
                    for ends in ((client, server), (server, client)):
                        threading.Thread(target=_pass_on, args=ends, daemon=True).start()


def _pass_on(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    _close(target)


def _close(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
    each.close()


class At(Callback):
    """Calls each action after the step that it stands under."""

    def __init__(self, actions):
        self.act = lambda step: actions.pop(step, lambda: None)()

    def on_train_batch_end(self, trainer, *_):
        self.act(trainer.global_step)


class WandbServer(ThreadingHTTPServer):
    """Answers as much as the real SDK needs to open, fill, finish and resume a run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbRequest)
        self.runs, self.deleted, self.refuses_key, self.takes_rows = {}, set(), False, True
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A relay that is cut leaves requests half read."""

    def history(self, run_id):
        return [json.loads(line) for _, line in sorted(self.runs[run_id]["history"].items())]

    def answer(self, path, body):
        if self.refuses_key:
            return 401, {"errors": [{"message": "user is not logged in"}]}
        if path.endswith("/file_stream"):
            return self._stream(path.split("/")[-2], body) if self.takes_rows else (503, {})
        query, given = body.get("query", ""), body.get("variables") or {}
        project = {"id": "p", "name": given.get("project") or "t", "entity": {"id": "e", "name": "me"}}
        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            if name in self.deleted:
                return 410, {"errors": [{"message": f"run {name} was previously created and deleted; try a new id"}]}
            run = self.runs.setdefault(name, {"history": {}, "summary": "{}", "config": "{}", "exit": None})
            run["config"] = given.get("config") or run["config"]
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": project | {"bucket": self._status(given["name"])}}}
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        return 200, {"data": {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}"}}}

    def _stream(self, name, body):
        run, files = self.runs[name], body.get("files", {})
        if rows := files.get("wandb-history.jsonl"):
            run["history"].update(enumerate(rows["content"], rows["offset"]))
        if summary := files.get("wandb-summary.json"):
            run["summary"] = summary["content"][-1]
        if body.get("complete"):
            run["exit"] = body.get("exitcode", 0)
        return 200, {"exitcode": None, "limits": {}}

    def _status(self, name):
        if name not in self.runs or name in self.deleted:
            return None
        run = self.runs[name]
        tail = [line for _, line in sorted(run["history"].items())][-1:]
        counts = {"historyLineCount": len(run["history"]), "eventsLineCount": 0, "logLineCount": 0}
        texts = {"summaryMetrics": run["summary"], "config": run["config"], "historyTail": json.dumps(tail)}
        return {"id": name, "name": name, "eventsTail": "[]", "wandbConfig": '{"t": 1}', **counts, **texts}


class _WandbRequest(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        data = gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data
        status, answer = self.server.answer(self.path, json.loads(data))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
