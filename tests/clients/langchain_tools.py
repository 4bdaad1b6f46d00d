"""Prints how a tool round trip goes in LangChain, streamed and not."""

import functools
import json
import operator
import sys

import langchain_openai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool


@tool
def weather(city: str, days: int) -> str:
    """The weather in a city."""
    return f"mild in {city} for {days} days"


chat = langchain_openai.ChatOpenAI(model="m", base_url=sys.argv[1], api_key="any", max_retries=0).bind_tools([weather])
answers = []
for ask in (chat.invoke, lambda messages: functools.reduce(operator.add, chat.stream(messages))):
    question = HumanMessage("Shall I take a coat?")
    asked = ask([question])
    answers.append(ask([question, asked, *map(weather.invoke, asked.tool_calls)]).content)
print(json.dumps({"answers": answers}))
