"""A BentoML service that does nothing, as the floor for a start."""

import bentoml


@bentoml.service(metrics={"enabled": False})
class Empty:
    pass
