"""Prints what LangChain and LiteLLM get, streamed and not."""

import json
import sys

import langchain_openai
import litellm

url, prompt = sys.argv[1:]
messages = [{"role": "user", "content": prompt}]
options = {"max_tokens": 8, "temperature": 0, "api_key": "any", "max_retries": 0}

llm = langchain_openai.OpenAI(model="m", base_url=url, **options)
chat = langchain_openai.ChatOpenAI(model="m", base_url=url, **options)
lite_text = {"model": "text-completion-openai/m", "api_base": url, **options}
lite_chat = {"model": "openai/m", "api_base": url, "messages": messages, **options}
texts = [
    llm.invoke(prompt),
    llm.batch(["other", prompt])[1],
    "".join(llm.stream(prompt)),
    litellm.text_completion(prompt=prompt, **lite_text).choices[0].text,
    "".join(chunk.choices[0].text or "" for chunk in litellm.text_completion(prompt=prompt, stream=True, **lite_text)),
]
chats = [
    chat.invoke(prompt).content,
    "".join(chunk.content for chunk in chat.stream(prompt)),
    litellm.completion(**lite_chat).choices[0].message.content,
    "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(**lite_chat, stream=True)),
]
try:
    litellm.completion(**lite_chat | {"messages": [{"role": "user", "content": " cat" * 1100}]})
    sys.exit("LiteLLM saw no overflow.")
except litellm.ContextWindowExceededError:
    print(json.dumps({"texts": texts, "chats": chats}))
