"""The BentoML service. It wires a model to the routes."""

from typing import Any

import bentoml
from _bentoml_sdk import Service
from starlette.types import ASGIApp

from llms.api.app import create_app, in_front_of
from llms.api.host import Host
from llms.api.preflight import prepare_to_serve

host = Host()


class WithRoutes(Service[Any]):
    def to_asgi(self, is_main: bool = True) -> ASGIApp:
        return in_front_of(super().to_asgi(is_main), create_app(host))


@bentoml.service(name="tabstop", service_class=WithRoutes)
class Tabstop:
    """Code completions for editors and OpenAI clients. `TABSTOP_*` variables choose the model and its settings."""

    @bentoml.on_deployment
    def prepare() -> None:  # BentoML calls it on the class
        prepare_to_serve()

    def __init__(self) -> None:
        host.start()

    async def __is_ready__(self) -> bool:
        return host.ready

    @bentoml.on_shutdown
    def stop(self) -> None:
        host.stop()
