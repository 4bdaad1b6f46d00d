"""An editor that speaks LSP to a real `tabstop lsp`, in plain JSON."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time

from tests.support import PROJECT
from tests.support.waiting import wait_until

INLINE = {"textDocument": {"inlineCompletion": {}}, "window": {"workDoneProgress": True}}


class Editor:
    def __init__(self, root, *flags, capabilities=INLINE, env=None, program=None, checkout=PROJECT, **more):
        """`more` are further parameters of `initialize`."""
        self.root, self.received, self._ids = root, [], itertools.count()
        self.configuration, self.may_configure = None, threading.Event()
        self.may_configure.set()
        env = {"XDG_STATE_HOME": str(root.parent / "state"), **(env or {})}
        self.process = self._start(program, ["lsp", *map(str, flags)], root if program else checkout, os.environ | env)
        self._writing = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()
        started = self.request("initialize", processId=None, rootUri=root.as_uri(), capabilities=capabilities, **more)
        self.capabilities = self.answer(started)["result"]["capabilities"]
        self.notify("initialized")

    def _start(self, program, arguments, folder, env):
        command = [*([program] if program else [sys.executable, "-m", "llms.cli"]), *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.answer(self.request("shutdown"))
            self.notify("exit")
        self.process.wait(60)

    def notify(self, method, **params):
        self._send({"method": method} | ({} if method == "exit" else {"params": params}))

    def request(self, method, **params):
        self._send(
            {"id": (number := next(self._ids)), "method": method} | ({} if method == "shutdown" else {"params": params})
        )
        return number

    def answer(self, number):
        def find():
            return next((each for each in self.received if each.get("id") == number and "method" not in each), None)

        return wait_until(find, lambda: self.received)

    def sent(self, method):
        return [each["params"] for each in self.received if each.get("method") == method]

    @property
    def errors(self):
        return [each["message"] for each in self.sent("window/showMessage") if each["type"] == 1]

    def document(self, name, **fields):
        return {"uri": name if ":" in name else (self.root / name).as_uri(), **fields}

    def open(self, name, text, language="x"):
        self.notify("textDocument/didOpen", textDocument=self.document(name, languageId=language, version=0, text=text))

    def change(self, name, **change):
        self.notify("textDocument/didChange", textDocument=self.document(name, version=1), contentChanges=[change])

    def ask(self, name, line, character, method="inlineCompletion", **context):
        place = {"textDocument": self.document(name), "position": {"line": line, "character": character}}
        return self.request(f"textDocument/{method}", **place, context={"triggerKind": 2, **context})

    def items(self, *place, **context):
        return self.answer(self.ask(*place, **context))["result"]["items"]

    def run(self, command, *arguments):
        return self.answer(self.request("workspace/executeCommand", command=command, arguments=arguments))

    def _send(self, message):
        data = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with self._writing:
            self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
            self.process.stdin.flush()

    def _read(self):
        while headers := b"".join(itertools.takewhile(bytes.strip, self.process.stdout)):
            message = json.loads(self.process.stdout.read(int(headers.split()[1])))
            if message.get("method") == "workspace/configuration":
                self.may_configure.wait()
                self._send({"id": message["id"], "result": [self.configuration]})
            elif "id" in message and "method" in message:
                self._send({"id": message["id"], "result": None})
            self.received.append(message | {"arrived_at": time.perf_counter()})
