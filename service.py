"""The BentoML service. It wires the models to the routes."""

import os
from typing import Any

import bentoml
from _bentoml_sdk import Service
from starlette.types import ASGIApp

from configs.settings import MTP
from llms.serving.host import Host
from llms.serving.packaging import IMAGE_VARIABLES, BuildArguments
from llms.serving.supervisor import exit_with_supervisor, prepare_to_serve, turn_off_tracking

turn_off_tracking()
arguments = BuildArguments(**vars(bentoml.use_arguments()))
held = {"TABSTOP_MODEL": arguments.model, "TABSTOP_DRAFT_MODEL": arguments.draft_model}
for name, value in (arguments.variables | {name: tag for name, tag in held.items() if tag}).items():
    os.environ.setdefault(name, value)

host = Host()


class WithRoutes(Service[Any]):
    def to_asgi(self, is_main: bool = True) -> ASGIApp:
        # Only a worker needs these, and it starts after the supervisor has imported this file.
        from llms.api.app import create_app, in_front_of
        from llms.api.connections import use_own_connections

        exit_with_supervisor()
        use_own_connections()
        return in_front_of(super().to_asgi(is_main), create_app(host))


@bentoml.service(
    name="tabstop",
    service_class=WithRoutes,
    image=arguments.image(),
    envs=IMAGE_VARIABLES,
    metrics={"enabled": False},
    # For BentoCloud's autoscaler and gateway. `bentoml deploy` has no flags for them.
    traffic={"concurrency": 4, "timeout": 300},
)
class Tabstop:
    """Code completions for editors and OpenAI clients. `TABSTOP_*` variables choose the models and their settings."""

    weights = bentoml.models.BentoModel(arguments.model) if arguments.model else None

    @bentoml.on_deployment
    def prepare() -> None:  # BentoML calls it on the class
        prepare_to_serve(is_bento=Tabstop.bento is not None)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        host.start()

    async def __is_ready__(self) -> bool:
        return host.ready

    @bentoml.on_shutdown
    def stop(self) -> None:
        host.stop()


other_models = (tag for tag in (arguments.draft_model, *arguments.other_models) if tag not in ("", MTP))
Tabstop.models += map(bentoml.models.BentoModel, other_models)  # type: ignore[attr-defined]
