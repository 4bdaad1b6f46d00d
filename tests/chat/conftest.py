import pytest

from tests.support import chats


@pytest.fixture(scope="module")
def _model(tmp_path_factory):
    with chats.Scripted(chats.build(tmp_path_factory.mktemp("chat"), chats.THINKING)) as llm:
        yield llm


@pytest.fixture(scope="module")
def speaking(_model):
    """The model, with this template, and forced to write `script` unless that is None."""

    def choose(template, script=None):
        _model.tokenizer.config["chat_template"], _model.script = template, script
        return _model

    return choose
