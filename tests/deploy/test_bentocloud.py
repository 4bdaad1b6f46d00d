"""The manual's commands, through BentoML's own command line, with a stub in place of its REST client."""

import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest
from bentoml._internal.cloud import BentoCloudClient
from bentoml._internal.cloud.bento import BentoAPI
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml_cli.cli import cli
from click.testing import CliRunner

from tests.support import PROJECT


def documented(command, **variables):
    text = (PROJECT / "docs" / "deploy.md").read_text().replace("\\\n", "")
    (line,) = re.findall(rf"(?m)^bentoml {command} .*", text)
    return [re.sub(r"\$(\w+)", lambda found: variables[found[1]], word) for word in shlex.split(line)[1:]]


@pytest.fixture
def rest():
    with (
        mock.patch("bentoml._internal.cloud.RestApiClient") as kind,
        mock.patch("logging.config.dictConfig"),  # the command would drop the other tests' log handlers
        mock.patch.object(BentoAPI, "push") as kind.return_value.push,
        BentoMLContainer.bentocloud_client.patch(BentoCloudClient("token", "http://127.0.0.1:9")),
    ):
        yield kind.return_value


def test_the_secret_holds_the_key(rest):
    result = CliRunner().invoke(cli, documented("secret create", KEY="s3cret"))
    assert result.exit_code == 0, result.output
    secret = rest.v1.create_secret.call_args.args[0]
    assert (secret.name, secret.content.type) == ("tabstop-keys", "env")
    assert [(item.key, item.value) for item in secret.content.items] == [("TABSTOP_API_KEY", "s3cret")]


@pytest.mark.full
def test_the_bento_its_secret_its_scaling_and_its_traffic_all_arrive(rest):
    built = subprocess.check_output([sys.executable, "-m", "bentoml", "build", "-o", "tag"], cwd=PROJECT, text=True)
    tag = built.rpartition("__tag__:")[2].strip()
    rest.v2.create_deployment.side_effect = SystemExit(0)
    result = CliRunner().invoke(cli, documented("deploy", bento=tag))
    assert result.exit_code == 0, result.output

    sent = rest.v2.create_deployment.call_args.kwargs["create_schema"]
    scaling = sent.services["tabstop"].scaling
    assert (sent.bento, sent.secrets, scaling.min_replicas, scaling.max_replicas) == (tag, ["tabstop-keys"], 1, 4)
    (service,) = rest.push.call_args.kwargs["bento"].info.services
    assert service.config["traffic"] == {"concurrency": 4, "timeout": 300}
