"""How a real server process ends."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.conftest import GPT2
from tests.support import PROJECT, servers
from tests.support.waiting import is_gone, wait_until

ENDLESS = {"prompt": "A", "max_tokens": 1000, "n": 32, "ignore_eos": True}


@pytest.mark.full
def test_sigterm_ends_the_server_although_a_client_never_reads(tiny):
    body = json.dumps({"prompt": [1] * 140, "n": 128, "echo": True, "logprobs": 20, "stream": True})
    with servers.tabstop(tiny("qwen2"), "--max-time", 2) as server, socket.socket() as reader, socket.socket() as slow:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        for connection, sent in ((slow, head + body[:9]), (reader, head + body)):
            connection.connect(("127.0.0.1", server.port))
            connection.sendall(sent.encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        server.process.terminate()
        assert server.process.wait(40) == 0  # sooner than a stalled client is dropped anyway
        assert "Traceback" not in server.log


@pytest.mark.full
def test_the_first_ctrl_c_says_what_it_waits_for_and_the_second_ends_everything():
    with servers.tabstop(GPT2) as server:
        processes, chunks = server.processes, server.stream("/v1/completions", ENDLESS)
        next(chunks)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Waiting for open replies to end" in server.log)
        assert all(next(chunks) for _ in range(300))
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 130
        wait_until(lambda: all(map(is_gone, processes)), seconds=10)
        assert "Traceback" not in server.log


@pytest.mark.full
@pytest.mark.parametrize("seconds", [0.15, 0.4, 1, 1.5, 2, 3, 4, 6])
def test_one_ctrl_c_during_the_start_ends_it_without_a_traceback(tiny, seconds):
    server = servers.tabstop(tiny("qwen2"))
    try:
        time.sleep(seconds)
        processes = server.processes
        server.process.send_signal(signal.SIGINT)
        server.process.wait(30)
        wait_until(lambda: all(map(is_gone, processes)), seconds=10)
    finally:
        server.kill()
    assert "Traceback" not in server.log


@pytest.mark.full
def test_the_worker_exits_when_its_supervisor_is_killed(tiny):
    with servers.tabstop(tiny("qwen2")) as server:
        _, *workers = server.processes
        assert workers
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)), seconds=10)
        socket.create_server(("127.0.0.1", server.port)).close()


@pytest.mark.full
def test_a_port_that_is_taken_during_the_start_gets_one_sentence(tiny):
    port = servers.free_port()
    command = [sys.executable, "-m", "llms.cli", "serve", tiny("qwen2"), "--family", "tests.support.subclasses:Racing"]
    env = os.environ | {"TABSTOP_PORT": str(port)}
    result = subprocess.run(command, env=env, cwd=PROJECT, capture_output=True, text=True, timeout=100)
    assert (result.returncode, "Traceback" in result.stdout + result.stderr) == (1, False)
    assert re.fullmatch(rf"Error: Cannot listen on 127.0.0.1 port {port} \(.*in use.*\n", result.stderr)


@pytest.mark.parametrize("arguments", [["serve", GPT2], ["import", GPT2], ["models"]], ids=lambda each: each[0])
def test_a_home_that_cannot_be_written_gets_one_sentence(tmp_path, arguments):
    (tmp_path / "file").touch()  # nothing can be made under it, even by root
    env = {name: value for name, value in os.environ.items() if name != "BENTOML_HOME"}
    command = [sys.executable, "-m", "llms.cli", *arguments]
    result = subprocess.run(
        command, env=env | {"HOME": str(tmp_path / "file")}, cwd=PROJECT, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 1
    assert re.fullmatch("Error: The model store cannot be made in .*BENTOML_HOME.*\n", result.stderr)
