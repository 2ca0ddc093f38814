"""OpenAI's Agents SDK and its client's helpers, against a scripted model. The client validates every response."""

import asyncio
from typing import Literal

import pytest

agents = pytest.importorskip("agents")
from pydantic import BaseModel  # noqa: E402
from scripted import END, Scripted  # noqa: E402

CALL = '<think>I need the tides.</think>Let me look.<tool_call>\n{"name": "tide", "arguments": %s}\n</tool_call>'


class Place(BaseModel):
    harbour: Literal["Bergen", "Oslo"]
    pier: int


class Report(BaseModel):
    hour: int


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("protocol", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@pytest.mark.parametrize(("output_type", "expected"), [(None, '{"hour": 12}'), (Report, Report(hour=12))])
def test_an_agent_completes_a_tool_loop(protocol, streams, output_type, expected):
    call, asked = CALL % '{"place": {"harbour": "Bergen", "pier": 3}}', []
    call = call.replace("Let me look.", "") if output_type else call
    server = Scripted().writes(call + END, f'{{"hour": 12}}{END}')

    @agents.function_tool
    def tide(place: Place) -> str:
        """Find high water."""
        asked.append(place)
        return "at 12:07"

    async def run():
        model = getattr(agents, protocol)("base", server.client())
        agent = agents.Agent("Pilot", instructions="Be brief.", model=model, tools=[tide], output_type=output_type)
        options = {
            "run_config": agents.RunConfig(
                tracing_disabled=True, model_settings=agents.ModelSettings(include_usage=True)
            )
        }
        if not streams:
            return await agents.Runner.run(agent, "When?", **options)
        result = agents.Runner.run_streamed(agent, "When?", **options)
        assert [event async for event in result.stream_events()]
        return result

    result = asyncio.run(run())
    assert (result.final_output, asked) == (expected, [Place(harbour="Bergen", pier=3)])
    assert all(text in server.prompt for text in ("Be brief.", "Find high water.", '"Bergen", "pier": 3', "at 12:07"))
    assert result.context_wrapper.usage.input_tokens == sum(len(job.prompt) for job in server.model.jobs)
    assert all(job.constraint is not None for job in server.model.jobs)  # the SDK's tools are strict


def test_the_clients_helpers_parse_a_response():
    server = Scripted().writes(f'<think>Hm</think>{{"hour": 12}}{END}')
    request = {"model": "base", "input": "When?", "text_format": Report, "reasoning": {"summary": "auto"}}

    async def run():
        async with server.client().responses.stream(**request) as stream:
            return await server.client().responses.parse(**request), await stream.get_final_response()

    assert [response.output_parsed for response in asyncio.run(run())] == [Report(hour=12)] * 2
