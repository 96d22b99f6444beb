"""The manual's recipes, with the real clients and public models. They need the extra `clients`."""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest
from servers import serving
from support import ROOT, command, run

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(not importlib.util.find_spec("agents"), reason='Install ".[clients]".'),
]

CLIENTS = re.search(r"## Clients\n.*?\n## ", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[0]

# Some clients report to their makers, or download a tokenizer. Here none may.
ONLY_THE_SERVER = """
import sys

def refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and type(arguments[1]) is tuple):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print("OTHER HOST", host, file=sys.stderr)
            raise PermissionError(host)

sys.addaudithook(refuse_other_hosts)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for source, name in re.findall(r"keras-xformer export (\S+) (\S+)", CLIENTS):
        assert command("export", source, folder / name).returncode == 0
    with serving(*folder.glob("*.onnx")) as running:
        yield running


def run_recipe(server, heading, checks, folder):
    """What it prints. `checks` go on in the same process."""
    recipe = re.search(rf"### {heading}\n.*?```py\n(.*?)```", CLIENTS, re.DOTALL)[1]
    parts = ONLY_THE_SERVER, recipe.replace("http://127.0.0.1:8000", server.url), checks
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    code = "\n".join(map(textwrap.dedent, parts))
    result = run("-c", code, cwd=folder, ABSENT_MODULES="", NO_PROXY="127.0.0.1", **quiet)
    assert result.returncode == 0 and "OTHER HOST" not in result.stderr, result.stderr[-4000:]
    return result.stdout


def test_llama_index_finds_a_fact_in_a_folder_of_long_documents(server, tmp_path):
    sentences = {
        "bakery": "On day {} the bakery sold rye bread and cakes, and ordered more flour.",
        "railway": "Train {} left the station on time, and carried coal over the mountains.",
        "coast": "In night {} the lighthouse shone over the harbour, and the ships came home.",
    }
    (tmp_path / "documents").mkdir()
    for name, sentence in sentences.items():
        lines = [sentence.format(number) for number in range(150)]
        if name == "coast":
            lines[::10] = ["Ingrid Solberg keeps the lighthouse."] * 15
        (tmp_path / f"documents/{name}.txt").write_text(" ".join(lines))
    checks = """
        assert len(index.docstore.docs) >= 9
        assert min(len(x.text.split()) for x in answer.source_nodes) > 256  # MiniLM's window.
    """
    printed = run_recipe(server, "LlamaIndex", checks, tmp_path)
    assert "Ingrid" in printed and printed.endswith("coast.txt\n")


def test_langchain_calls_a_tool(server, tmp_path):
    # LangChain would download OpenAI's tokenizer, of which LlamaIndex has a copy.
    llama_index = Path(importlib.util.find_spec("llama_index.core").origin).parent
    checks = f"""
        import os, openai, pytest

        assert [call["args"] for call in reply.tool_calls] == [{{"city": "Oslo"}}]
        assert len(vector) == 384
        for speaks_responses in (False, True):
            model = ChatOpenAI(model="assistant", use_responses_api=speaks_responses, **server)
            first, *rest = model.bind_tools([get_weather]).stream(messages[:1])
            (call,) = (streamed := sum(rest, first)).tool_calls
            later = [messages[0], streamed, get_weather.invoke(call)]
            assert "12 degrees" in model.invoke(later).text

        os.environ["TIKTOKEN_CACHE_DIR"] = {str(llama_index / "_static/tiktoken_cache")!r}
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
            OpenAIEmbeddings(model="vectors", **server).embed_query("Rain")
    """
    assert "12 degrees" in run_recipe(server, "LangChain", checks, tmp_path)


def test_the_agents_sdk_runs_an_agent_with_a_tool(server, tmp_path):
    checks = """
        import asyncio, typing, pydantic

        async def streamed():
            run = Runner.run_streamed(agent, "What is the weather in Oslo?")
            events = [x.data async for x in run.stream_events() if x.type == "raw_response_event"]
            deltas = [x.delta for x in events if x.type == "response.output_text.delta"]
            assert len(deltas) > 1 and "".join(deltas) == run.final_output == result.final_output

        class Sky(pydantic.BaseModel):
            sky: typing.Literal["clear", "raining"]

        asked, answered = (x.usage for x in result.raw_responses)
        assert answered.input_tokens_details.cached_tokens >= asked.input_tokens
        later = [*result.to_input_list(), {"role": "user", "content": "How is the sky?"}]
        judge = Agent(name="Judge", model="assistant", instructions="Be brief.", output_type=Sky)
        assert isinstance(Runner.run_sync(judge, later).final_output, Sky)
        asyncio.get_event_loop().run_until_complete(streamed())
    """
    assert "12 degrees" in run_recipe(server, "The OpenAI Agents SDK", checks, tmp_path)
