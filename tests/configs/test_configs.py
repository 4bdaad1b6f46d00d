import os
import subprocess
import sys

import pytest

from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.settings import Settings
from configs.starcoder import StarCoderConfig
from llms import LLM
from tests.support import PROJECT

construct = StarCoderConfig().model_construct_env


def test_arguments_beat_variables_which_beat_the_familys_defaults(monkeypatch):
    assert construct().temperature == 0.2
    monkeypatch.setenv("TABSTOP_TEMPERATURE", "0.7")
    monkeypatch.setenv("TABSTOP_MAX_NEW_TOKENS", "9")
    assert (construct().temperature, construct().max_tokens) == (0.7, 9)
    assert construct(temperature=0, max_tokens=None).changes_from(construct()) == {"temperature": 0}


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("ignore_eos", "false", False),
        ("ignore_eos", "False", False),
        ("ignore_eos", "0", False),
        ("ignore_eos", "true", True),
        ("ignore_eos", "", False),
        ("top_p", ".5", 0.5),
        ("stop", "]", ("]",)),
        ("stop", '["a", "\\n"]', ("a", "\n")),
        ("logit_bias", '{"7": -1}', {"7": -1.0}),
        ("early_stopping", "never", "never"),
        ("cache_salt", "123", "123"),
    ],
)
def test_variables_are_read_by_their_type(monkeypatch, variable, text, value):
    monkeypatch.setenv(f"TABSTOP_{variable.upper()}", text)
    assert getattr(construct(), variable) == value


@pytest.mark.parametrize(
    ("variable", "text"), [("THREADS", "1.9"), ("THREADS", "two"), ("PRECISION", "int3"), ("CACHE_MB", "nan")]
)
def test_a_bad_variable_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(f"TABSTOP_{variable}", text)
    with pytest.raises(InvalidValueError, match=f"TABSTOP_{variable} must be"):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("echo", "false"),
        ("echo", 1),
        ("n", 1.9),
        ("n", True),
        ("n", "2"),
        ("n", 0),
        ("seed", 10**400),
        ("temperature", float("nan")),
        ("temperature", "0"),
        ("top_p", 1.1),
        ("stop", [None]),
        ("stop", 5),
        ("stop_token_ids", "12"),
        ("logit_bias", {"1": "high"}),
        ("logit_bias", {"1": 101}),
        ("mirostat_mode", False),
        ("temprature", 1),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(InvalidValueError, match=name) as caught:
        construct(**{name: value})
    assert caught.value.param == name


def test_two_names_of_one_option_must_agree():
    assert construct(max_tokens=3, max_new_tokens=3).max_tokens == 3
    with pytest.raises(InvalidValueError, match="one option"):
        construct(max_tokens=3, max_new_tokens=4)


def test_generation_config_for_transformers():
    config = construct(max_tokens=7, n=2, stop="\n", repetition_penalty=1.2).to_generation_config()
    config.validate(strict=True)
    assert (config.max_new_tokens, config.num_return_sequences, config.stop_strings) == (7, 2, ["\n"])
    assert (config.do_sample, config.temperature, config.top_p, config.top_k) == (True, 0.2, 0.95, 0)
    greedy = construct(temperature=0).to_generation_config()
    greedy.validate(strict=True)
    assert greedy.do_sample is False
    assert GenerationOptions(num_beams=3).to_generation_config().num_beams == 3


@pytest.mark.parametrize(("module", "absent"), [("llms.cli.main", "bentoml"), ("service", "transformers")])
def test_the_command_and_the_supervisor_import_nothing_heavy(module, absent):
    script = f"import sys, {module}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=PROJECT, text=True).split()
    assert module in modules
    assert not {"torch", "numba", absent} & set(modules)


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("TABSTOP_TEMPRATURE", "; did you mean TABSTOP_TEMPERATURE?"),
        ("TABSTOP_APIKEY", "; did you mean TABSTOP_API_KEY?"),
        ("tabstop_threads", "; did you mean TABSTOP_THREADS?"),
        ("TABSTOP_XYZZY", "."),
    ],
)
def test_an_unknown_variable_is_named_once_without_its_value(monkeypatch, caplog, variable, hint):
    monkeypatch.setattr(
        os, "environ", {**os.environ, variable: "s3cret", "TABSTOP_N_PREDICT": "1", "TABSTOP_PORT": "1"}
    )
    LLM(), LLM()
    assert caplog.messages == [f"{variable} is not one of tabstop's variables, and is ignored{hint}"]
