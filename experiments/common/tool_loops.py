"""One tool loop through each of three clients, with their defaults.

The model must call a tool, read its result and then answer. Each function returns that answer.
"""

import json
from collections.abc import Callable
from typing import Any, Literal

QUESTION = "When is high water at Westquay today? Use the tool."
TIMES = {"Eastquay": "09:05", "Westquay": "14:32"}
Tool = Callable[[Any], str]


def recording_tool(asked: list[str]) -> Tool:
    def high_water(harbour: Literal["Eastquay", "Westquay"]) -> str:
        """Gives today's time of high water at a harbour."""
        asked.append(harbour)
        return TIMES[harbour]

    return high_water


def with_openai(url: str, model: str, tool: Tool) -> str:
    import openai

    schema = {"type": "object", "properties": {"harbour": {"enum": list(TIMES)}}}
    function = {"name": tool.__name__, "description": tool.__doc__}
    function |= {"parameters": schema | {"required": ["harbour"]}}
    tools, chat = [{"type": "function", "function": function}], [_question()]
    with openai.OpenAI(base_url=url, api_key="-") as client:
        for _ in range(5):
            reply = client.chat.completions.create(model=model, messages=chat, tools=tools)
            chat.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                result = tool(**json.loads(call.function.arguments))
                chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError("The model keeps calling tools.")


def with_pydantic_ai(url: str, model: str, tool: Tool) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    served = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key="-"))
    return Agent(served, tools=[tool]).run_sync(QUESTION).output


def with_langchain(url: str, model: str, tool: Tool) -> str:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model, base_url=url, api_key="-"), [tool])
    return agent.invoke({"messages": [_question()]})["messages"][-1].content


def _question() -> Any:
    return {"role": "user", "content": QUESTION}


LOOPS = {"openai": with_openai, "pydantic-ai": with_pydantic_ai, "LangChain": with_langchain}
