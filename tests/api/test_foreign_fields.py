"""Each request field that another server documents is read, refused by name, or listed in the manual as ignored."""

import json
import re

import ollama._types
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as OpenAIChat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as OpenAICompletion

from llms.api.foreign_fields import UNSUPPORTED
from tests.support import PROJECT
from tests.support.chats import HELLO
from tests.support.http import guarded

# From vLLM's request classes (002032ee), llama.cpp's server README (001648d2) and Ollama's types (fb307609).
VLLM = """use_beam_search top_k min_p repetition_penalty watermarking length_penalty stop_token_ids ignore_eos
include_stop_str_in_output min_tokens skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens
truncation_side allowed_token_ids prompt_logprobs logprob_token_ids bad_words add_special_tokens response_format
structured_outputs priority request_id session_id return_tokens_as_token_ids return_token_ids return_token_offsets
routed_experts_prompt_start return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs echo
repetition_detection thinking_token_budget stream_interval prompt_embeds"""
VLLM_CHAT = """include_reasoning add_generation_prompt continue_final_message documents chat_template
chat_template_kwargs media_io_kwargs mm_processor_kwargs return_prompt_text"""
LLAMA_CPP = """temperature dynatemp_range dynatemp_exponent top_k top_p min_p n_predict n_indent n_keep n_cmpl
n_cache_reuse stream stop typical_p repeat_penalty repeat_last_n presence_penalty frequency_penalty dry_multiplier
dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_probability xtc_threshold mirostat
mirostat_tau mirostat_eta grammar json_schema seed ignore_eos logit_bias n_probs min_keep t_max_predict_ms id_slot
cache_prompt return_tokens samplers timings_per_token return_progress sse_ping_interval post_sampling_probs
response_fields lora"""
LLAMA_CPP_CHAT = "reasoning_format reasoning_control generation_prompt parse_tool_calls parallel_tool_calls"
OLLAMA = "truncate shift _debug_render_only"
OLLAMA_OPTIONS = "min_p draft_num_predict"

BODIES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/infill": {"input_prefix": "a", "max_tokens": 1},
    "/tokenize": {"prompt": "a"},
    "/api/generate": {"prompt": "a", "options": {"num_predict": 1}},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 1}},
}
FIELDS = {
    "/v1/completions": [*OpenAICompletion.__annotations__, *f"{VLLM} {LLAMA_CPP}".split()],
    "/v1/chat/completions": [*OpenAIChat.__annotations__, *f"{VLLM} {VLLM_CHAT} {LLAMA_CPP} {LLAMA_CPP_CHAT}".split()],
    "/infill": f"input_prefix input_suffix input_extra prompt t_max_prompt_ms {LLAMA_CPP}".split(),
    "/tokenize": ["add_special", "parse_special", "with_pieces", "add_special_tokens", "return_token_strs"],
    "/api/generate": [*ollama._types.GenerateRequest.model_fields, *OLLAMA.split()],
    "/api/chat": [*ollama._types.ChatRequest.model_fields, *OLLAMA.split()],
}
FITS_NO_FIELD = [[[0.5]]]


def listed_under(heading):
    section = (PROJECT / "docs/api.md").read_text().partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\|.*", section))))


@pytest.fixture(scope="module")
def client(tiny):
    with guarded(tiny) as serving:
        yield serving


def is_noticed(client, path, name, body):
    """A field that is read cannot take this value, and one that is refused takes none."""
    response = client.post(path, content=json.dumps(body))
    assert response.status_code == 200 or (response.status_code == 400 and name in response.text), (name, response.text)
    return response.status_code == 400


def test_the_fields_that_go_unnoticed_are_exactly_those_that_the_manual_calls_harmless(client):
    ignored = set()
    for path, names in FIELDS.items():
        ignored |= {name for name in names if not is_noticed(client, path, name, BODIES[path] | {name: FITS_NO_FIELD})}
    for name in (*ollama._types.Options.model_fields, *OLLAMA_OPTIONS.split()):
        body = BODIES["/api/chat"] | {"options": {"num_predict": 1, name: FITS_NO_FIELD}}
        ignored |= set() if is_noticed(client, "/api/chat", name, body) else {name}
    assert ignored - {"model"} == listed_under("Ignored")


def test_a_field_that_is_refused_is_listed_and_passes_where_it_asks_for_nothing(client):
    assert listed_under("Refused") == set(UNSUPPORTED)
    for name, (neutral, _) in UNSUPPORTED.items():
        assert f"{name} is not supported" in client.refused("/v1/completions", **{name: "other"})["message"]
        for value in (None, *neutral):
            client.ok("/v1/completions", max_tokens=0, prompt="a", **{name: value})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9, "repetition_penalty_range": 64}),
        ({"repeat_penalty": 0.2, "repeat_last_n": 2}, {"repetition_penalty": 0.2, "repetition_penalty_range": 2}),
        ({"mirostat": 2, "mirostat_tau": 0}, {"mirostat_mode": 2, "mirostat_tau": 0}),
        ({"tfs_z": 0.1}, {"tfs": 0.1}),
    ],
)
def test_another_servers_name_has_the_effect_of_the_option(client, theirs, ours):
    def text(fields):
        return client.complete(prompt="def f(): def", temperature=1, seed=1, max_tokens=40, **fields)["text"]

    assert text(theirs) == text(ours) != text({})


def test_markers_stay_text_without_parse_special(client):
    counts = [client.ok("/tokenize", content="<|endoftext|>", parse_special=each)["count"] for each in (True, False)]
    assert counts[0] == 1 < counts[1]
