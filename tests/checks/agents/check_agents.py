"""Real agent frameworks, at their default settings, against `fewbits serve` on real models.

It runs in an environment of its own, without fewbits: FEWBITS is the command, MODEL the chat model
that the clients use, and SMOLLM3 a folder of SmolLM3-3B. `make agents` sets them.
"""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the temperature in Oslo right now? Use the tool."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "temperature", "description": "Gives the temperature in a city."}
ASKED = [{"role": "user", "content": QUESTION}]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=40)
    continent: Literal["Europe", "Asia", "Africa"]


def serving(folder, *arguments):
    command = [*shlex.split(os.environ["FEWBITS"]), "serve", *arguments, "--port", "0"]
    with (log := folder / "server.log").open("w") as file:
        server = subprocess.Popen(command, stderr=file)
    try:
        while not (found := re.search(r"at (http://127.0.0.1:\d+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)
        yield found[1]
    finally:
        server.terminate()
        server.wait()
    print(log.read_text())
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("server"), os.environ["MODEL"], "--name", "local")


@pytest.fixture
def temperature(url, monkeypatch):
    """Gives the tool. The test must have called it for Oslo."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY":
        monkeypatch.setenv(name, "unused")
    # The Agents SDK would otherwise send its traces to OpenAI.
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    cities = []

    def temperature(city: str) -> str:
        """Gives the temperature in a city."""
        cities.append(city)
        return "17 degrees Celsius"

    yield temperature
    assert "Oslo" in cities[0]


def require_answer(text):
    print(text)
    assert ("17" in text, "think>" in text, "tool_call" in text) == (True, False, False)


def test_openai(temperature):
    messages, tools = (
        [*ASKED],
        [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    )
    for _ in range(5):
        answer = openai.OpenAI().chat.completions.create(
            model="local", messages=messages, tools=tools
        )
        messages.append(reply := answer.choices[0].message)
        for call in reply.tool_calls or ():
            result = temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        if not reply.tool_calls:
            break
    require_answer(reply.content)


def test_anthropic(temperature):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="local", max_tokens=1024, messages=ASKED, tools=[anthropic.beta_tool(temperature)]
    )
    require_answer(runner.until_done().content[-1].text)


def test_the_agents_sdk(temperature):
    from agents import Agent, Runner, function_tool

    async def run():
        agent = Agent(name="Assistant", model="local", tools=[function_tool(temperature)])
        require_answer((await Runner.run(agent, QUESTION)).final_output)
        async for _ in (streamed := Runner.run_streamed(agent, QUESTION)).stream_events():
            pass
        require_answer(streamed.final_output)

    asyncio.run(run())


def test_langchain(temperature):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model, messages, wrapped = ChatOpenAI(model="local"), [*ASKED], tool(temperature)
    for _ in range(5):
        messages.append(reply := model.bind_tools([wrapped]).invoke(messages))
        messages += map(wrapped.invoke, reply.tool_calls)
        if not reply.tool_calls:
            break
    require_answer(reply.content)
    for options in {}, {"method": "function_calling"}:
        structured = model.with_structured_output(City, **options)
        assert isinstance(structured.invoke("Name the capital of Norway, and its continent."), City)


def test_llamaindex(temperature, url):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    async def run():
        # LlamaIndex has to be told what a model that is not OpenAI's can do.
        facts = {"is_chat_model": True, "is_function_calling_model": True}
        model = OpenAILike(model="local", api_base=f"{url}/v1", **facts)
        return await FunctionAgent(tools=[temperature], llm=model).run(QUESTION)

    require_answer(str(asyncio.run(run())))


@pytest.fixture
def smollm3(tmp_path):
    yield from serving(tmp_path, os.environ["SMOLLM3"], "--name", "local")


def test_a_long_system_prompt_is_prefilled_once(smollm3):
    rules = "".join(
        f"Rule {i}: orders from shop {i * 7} are sent on day {i % 5}.\n" for i in range(300)
    )
    task = "Call temperature for one city at a time: Oslo, Rome and Lima. Then list the results."
    messages = [{"role": "system", "content": rules}, {"role": "user", "content": task}]
    function, usages = FUNCTION | {"parameters": SCHEMA, "strict": True}, []
    client = openai.OpenAI(base_url=f"{smollm3}/v1", api_key="unused")
    for step in range(4):
        with client.chat.completions.stream(
            model="local",
            messages=messages,
            tools=[{"type": "function", "function": function}],
            tool_choice="required" if step < 3 else "auto",
            parallel_tool_calls=False,
            reasoning_effort="none",
            stream_options={"include_usage": True},
        ) as stream:
            answer = stream.get_final_completion()
        messages.append(reply := answer.choices[0].message)
        for call in reply.tool_calls or ():
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": f"{11 + step} degrees"}
            )
        usages.append(usage := answer.usage)
        print(
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            reply.tool_calls,
            reply.content,
        )
    assert usages[0].prompt_tokens > 5000
    for earlier, later in pairwise(usages):
        assert later.prompt_tokens_details.cached_tokens >= earlier.prompt_tokens


@pytest.fixture(scope="module")
def three_models(tmp_path_factory):
    small, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("three")
    yield from serving(folder, small, EMBEDDER, RERANKER, "--weights", "int8", "--context", "256")


def test_the_example_of_retrieval(three_models):
    root = Path(__file__).parents[3]
    arguments = root / "examples/rag.py", "How many bits does NF4 have?", root / "docs/formats.md"
    options = "--url", f"{three_models}/v1", "--passages", "1", "--words", "60"
    print(text := subprocess.check_output([sys.executable, *arguments, *options], text=True))
    assert "nf4" in text.partition("\n\n")[0].lower()


def test_schemathesis_finds_no_server_error(three_models, tmp_path):
    command = [Path(sys.executable).with_name("st"), "run", f"{three_models}/openapi.json"]
    options = "--checks", "not_a_server_error", "--max-examples", "150", "--seed", "1"
    more = "--request-timeout", "120", "--suppress-health-check", "all"
    variables = os.environ | {
        "SCHEMATHESIS_HOOKS": "hooks",
        "PYTHONPATH": str(Path(__file__).parent),
    }
    subprocess.run([*command, *options, *more], check=True, cwd=tmp_path, env=variables)
