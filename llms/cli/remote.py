"""A running server, for the commands that talk to one, and what `tabstop status` says of it."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import click
import httpx
import rich.filesize

from configs.errors import TabstopError, UnavailableError
from configs.server_config import plain_name
from llms.lsp import handshake
from llms.serving.keys import checked_key


class NoServerError(UnavailableError):
    pass


class RefusedError(TabstopError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._base_url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.url = re.sub(r"(?<=://)[^/]*@|/key/.*|\?.*", "", self._base_url)
        """The address without any key or password in it, for messages."""
        headers = {"authorization": f"Bearer {checked_key(api_key)}"} if api_key else {}
        try:
            self.is_local = handshake.is_local(httpx.URL(self._base_url))
        except httpx.InvalidURL:  # which the first request reports
            self.is_local = False
        timeout = httpx.Timeout(None, connect=5)  # a model may take minutes to load
        # Another machine is reached as the language server reaches it, by the environment's proxy and certificates.
        self._http = httpx.Client(headers=headers, timeout=timeout, trust_env=not self.is_local)

    def get(self, path: str) -> Any:
        with self._response("GET", path, timeout=30) as response:
            return json.loads(response.read())

    def post(self, path: str, body: Mapping[str, Any], timeout: float) -> Any:
        with self._response("POST", path, json=body, timeout=timeout) as response:
            return json.loads(response.read())

    def version(self) -> str:
        if not (version := self.get("/api/version").get("tabstop")):
            raise TabstopError(f"What answers at {self.url} is not tabstop.")
        return str(version)

    def model_called(self, name: str | None) -> str | None:
        """The id of the server's model of that name, if it has one. With no name, that of its model for chat."""
        for model in self.get("/v1/models")["data"]:
            if model.get("chat_default") if name is None else plain_name(name) in model.get("names", ()):
                return str(model["id"])
        return None

    def events(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        with self._response("POST", path, json={**body, "stream": True}) as response:
            for event in (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")):
                if "error" in event:
                    raise TabstopError(event["error"]["message"])
                yield event

    @contextlib.contextmanager
    def _response(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            checked = handshake.extensions(self._base_url)
            with self._http.stream(method, self._base_url + path, extensions=checked, **arguments) as response:
                if not response.is_success:
                    error = json.loads(response.read())["error"]
                    raise RefusedError(error if isinstance(error, str) else error["message"], response.status_code)
                yield response
        except handshake.NotTabstopError as error:
            raise NoServerError(f"Nothing was sent to {self.url}: {error}.") from None
        except httpx.ConnectError as error:
            if self.is_local and self.url.startswith("http:"):
                raise NoServerError(f"No server answers at {self.url}; `tabstop serve` starts one.") from None
            raise NoServerError(f"The server at {self.url} cannot be reached ({error}).") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"The server at {self.url} did not answer: {error}.") from None
        except (json.JSONDecodeError, KeyError):
            raise TabstopError(f"What answers at {self.url} is not tabstop.") from None


def print_status(server: Remote) -> None:
    version = server.version()
    models, running = server.get("/v1/models")["data"], {each["name"]: each for each in server.get("/api/ps")["models"]}
    click.echo(f"tabstop {version} is ready at {server.url}")
    for place, model in enumerate(models):
        roles = [role for role, has in (("completion", place == 0), ("chat", model["chat_default"])) if has]
        click.echo(f"\n{click.style(model['id'], bold=True)}")
        if (purpose := model.get("purpose", "generate")) != "generate":
            click.echo(f"  purpose  {purpose}")
        elif roles:
            click.echo(f"  default  for {' and '.join(roles)}")
        if loaded := running.get(model["id"]):
            size, device = rich.filesize.decimal(loaded["size"]), "a GPU" if loaded["size_vram"] else "the CPU"
            click.echo(f"  loaded   {size} of weights at {loaded['details']['quantization_level']}, on {device}")
        else:
            click.echo("  loaded   no; the next request for it loads it")
        click.echo(f"  context  {model['max_model_len'] or 'unknown'} tokens")
        click.echo(f"  infill   {model['fim_format'] or ('yes' if model['fill_in_the_middle'] else 'no')}")
        for source, name in (("model", model.get("draft_model")), ("text", "the text")):
            if counts := model.get("draft_tokens", {}).get(source):
                total = sum(counts.values())
                click.echo(f"  drafts   from {name}: {counts['accepted'] / total:.0%} of {total} tokens accepted")
            elif name and source == "model":
                click.echo(f"  drafts   from {name}: none yet")
