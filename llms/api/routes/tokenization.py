"""The model's tokenizer, for clients that have no copy of it. Both vLLM's and llama.cpp's field names work."""

import attrs
from starlette.responses import Response

from configs.errors import InvalidValueError
from configs.strict import field
from llms.api.call import Endpoint, HTTPCall
from llms.api.responses import JSONResponse, LargeJSONResponse
from llms.chat.template import template_of
from llms.prompts.token_rules import check_ids


@attrs.frozen(kw_only=True)
class TokenizeBody:
    prompt: str = field(
        attrs.NOTHING, "The text. Markers in it become their tokens.", high=1 << 20, aliases=("content",)
    )
    add_special_tokens: bool | None = field(
        None, "Add the model's start and end tokens. By default only for `prompt`.", aliases=("add_special",)
    )
    parse_special: bool = field(True, "False leaves markers as text.")
    with_pieces: bool = field(False, "Not supported.", aliases=("return_token_strs",))

    def __attrs_post_init__(self) -> None:
        if self.with_pieces:
            message = "with_pieces and return_token_strs are not supported; /detokenize gives a token's text."
            raise InvalidValueError(message, "with_pieces")


@attrs.frozen(kw_only=True)
class DetokenizeBody:
    tokens: tuple[int, ...] = field(attrs.NOTHING, "Token ids.")


async def tokenize(call: HTTPCall[TokenizeBody]) -> Response:
    """Text to token ids."""
    tokenizer, wraps = call.llm.tokenizer, call.body.add_special_tokens
    ids = await call.host.threads.run(lambda: tokenizer.encode(call.body.prompt, markers=call.body.parse_special))
    if "prompt" in call.fields if wraps is None else wraps:
        ids = [*tokenizer.start_ids, *ids, *tokenizer.end_ids]
    return await LargeJSONResponse.of(
        {"tokens": ids, "count": len(ids), "max_model_len": call.llm.backend.context_length}
    )


async def detokenize(call: HTTPCall[DetokenizeBody]) -> Response:
    """Token ids to text."""
    await call.host.threads.run(check_ids, call.llm.tokenizer, "tokens", call.body.tokens)
    text = await call.host.threads.run(call.llm.tokenizer.decode, call.body.tokens)
    return await LargeJSONResponse.of({"prompt": text, "content": text})


async def describe(call: HTTPCall[None]) -> Response:
    """The special tokens and the chat template."""
    tokenizer = call.llm.tokenizer
    tokens = {role: tokenizer.named_token(role) for role in ("eos_token", "bos_token", "pad_token")}
    # GPT-2's tokenizer names no end token, and only the model's config does.
    tokens["eos_token"] = tokens["eos_token"] or tokenizer.decode(sorted(call.llm.model_facts.stop_ids)[:1]) or None
    return JSONResponse(tokens | {"chat_template": template_of(tokenizer.config).source})


ENDPOINTS = (
    Endpoint("/tokenize", tokenize, TokenizeBody),
    Endpoint("/detokenize", detokenize, DetokenizeBody),
    Endpoint("/tokenizer_info", describe),
)
