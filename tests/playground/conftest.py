import pytest

from tests.playground import browsers
from tests.playground.script import Script
from tests.playground.user import SCREENS, User
from tests.support import checkpoints, projects, servers, vocabularies

MODELS = ("coder", "talker")  # the first is the default, and the last is for chat
# The server takes a model for one that thinks if its template knows the markers.
THINKING_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content.split('</think>')[-1] }}\n{% endfor %}"
    "assistant: "
)
MODEL_TABLE = """
[[models]]
name = "team/{name}"
model = "{path}"
family = "tests.playground.script:Scripted"
"""


@pytest.fixture(scope="package")
def chromium():
    # Playwright keeps an event loop running in this thread, so it must end before other folders' tests begin.
    # The headless shell spares each test the building of a window around its page.
    with browsers.chromium("chromium-headless-shell") as browser:
        yield browser


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Has a model with FIM markers, a chat model without them, and a repository."""
    folder = tmp_path_factory.mktemp("playground")
    checkpoints.build("qwen2", folder / "coder", max_position_embeddings=4096)
    checkpoints.build("qwen2", folder / "talker", vocabularies.byte_level(), max_position_embeddings=2048)
    for name in MODELS:
        (folder / name / "chat_template.jinja").write_text(f"{name}\n{THINKING_TEMPLATE}")
    tables = (MODEL_TABLE.format(name=name, path=folder / name) for name in MODELS)
    (folder / "models.toml").write_text("".join(tables))
    projects.write_files(folder / "project", {"shapes.py": projects.SHAPES})
    Script(folder / "script.json").say("")
    return folder


@pytest.fixture(scope="package")
def serve(folder):
    def serve(*flags, **variables):
        # It has a store of its own, since the shared one is emptied after each file of tests.
        env = {"PLAYGROUND_SCRIPT": str(folder / "script.json"), "BENTOML_HOME": str(folder / "home"), **variables}
        return servers.tabstop("--config", folder / "models.toml", *flags, env=env)

    return serve


@pytest.fixture(scope="package")
def scripted_server(folder, serve):
    with serve("--repository", folder / "project", TABSTOP_TOP_K="250") as server:
        yield server


@pytest.fixture
def script(folder):
    script = Script(folder / "script.json")
    yield script
    script.say("")


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def user(chromium, scripted_server, script, screen):
    with User(chromium, screen, scripted_server.url) as user:
        browsers.expect(user.page.locator("#editor-status")).to_have_text("No suggestion here")
        yield user
