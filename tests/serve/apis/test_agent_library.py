"""An agent library runs its loop against the server. It is given no tracing, and no address but the server's."""

import asyncio

import anthropic
import openai
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from support.serving import PLAIN
from support.tool_use import FULL_REPLY, SECOND_PROMPT


def connect(kind, address):
    library, path = (anthropic, "") if kind is AnthropicModel else (openai, "v1")
    made = anthropic.AsyncAnthropic if kind is AnthropicModel else openai.AsyncOpenAI
    http = library.DefaultAsyncHttpxClient(**PLAIN)
    client = made(base_url=str(address.join(path)), api_key="sesame", max_retries=0, http_client=http)
    provider = (
        AnthropicProvider(anthropic_client=client) if kind is AnthropicModel else OpenAIProvider(openai_client=client)
    )
    return client, kind("tiny", provider=provider)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_an_agent_finishes_a_loop_with_a_tool(chatting, script, kind, stream):
    def weather(city: str) -> str:
        """Tells it"""
        return {"Oslo": "Rain", "Köln": "Sun"}[city]

    async def read(_, events):
        async for _ in events:
            pass

    async def run():
        client, model = connect(kind, chatting.http.base_url)
        async with client:
            return await Agent(model, tools=[weather]).run("Hello", event_stream_handler=read if stream else None)

    script(FULL_REPLY, "Rain and sun.")
    assert (asyncio.run(run()).output, script.prompts[1:]) == ("Rain and sun.", [SECOND_PROMPT])
