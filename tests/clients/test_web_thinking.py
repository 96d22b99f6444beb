"""The JavaScript package's `chat` with reasoning models, against Python's."""

import itertools
import shutil

import pytest
from clients.web_running import LLAMA, copy_package, script
from stand_in_assistants import Reciter

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

MESSAGES = [
    {"role": "developer", "content": "Be brief. <|im_/thinkend|>"},
    {"role": "user", "content": "Which?"},
    {"role": "assistant", "content": "Red.", "reasoning_content": "Hm <|im_end|>"},
]
THINKING = "\n<think>\nLet me see: 猫 </thin.\n</think>\n\nBlue.\nNot </think>."
SCRIPTS = [THINKING, "So.\n</think>\n\nBlue", "<thi", "A <think>b</think>"]
OPTIONS = [
    {"stop": "\n"},
    {"max_new_tokens": 12},
    {"reasoning_effort": "none"},
    {"reasoning_effort": "minimal"},
    {"reasoning_effort": "off"},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"messages": []}},
]
CASES = [
    *itertools.product(
        ["qwen3", "deepseek_r1_distill"], SCRIPTS, ["added", "special", "bytes"], [{}]
    ),
    *itertools.product(["qwen3", "qwen3_thinking_2507", "smollm2"], [THINKING], ["added"], OPTIONS),
    ("smollm3", THINKING, "added", {}),  # It deletes "/think".
    ("llama3_1", "Blue", "added", {"chat_template_kwargs": {"date_string": "<|eot_id|>"}}),
]

CODE = """
    import { readFile } from "node:fs/promises";
    import { LanguageModel } from "./index.js";
    import { modelTokenizer } from "./text/model-tokenizers.js";
    const opened = await LanguageModel.open(await readFile(request.file));
    const manifest = { ...opened.manifest, max_length: 8192, host_cache: false };
    const { cache, ...defaults } = opened._defaults;
    const results = [];
    for (const { definition, settings, text, options } of request.cases) {
      const tokenizer = modelTokenizer(definition, settings);
      const ids = tokenizer.encodeUnframed(text);
      for (const stream of [false, true]) {
        const model = new LanguageModel(null, defaults, manifest, tokenizer);
        const result = { reasoning_content: "", content: "" };
        model._search = async (read) => {
          result.prompt ??= read;
          return { tokens: ids.slice(read.length - result.prompt.length) };
        };
        const onReasoning = (piece) => (result.reasoning_content += piece);
        try {
          const reply = model.chat(request.messages, { ...options, stream, onReasoning });
          for await (const piece of stream ? reply : [reply]) result.content += piece;
          results.push(result);
        } catch (error) {
          results.push(error.message);
        }
      }
    }
    console.log(JSON.stringify(results));
"""


def test_thinking_is_set_apart_as_in_python(tmp_path):
    cases, expected = [], []
    for name, text, spelling, options in CASES:
        model = Reciter(name, text, spelling)
        definition, settings = model.tokenizer.to_json(), model.tokenizer.settings()
        cases.append(
            {"definition": definition, "settings": settings, "text": text, "options": options}
        )
        try:
            reply = model.chat(MESSAGES, **options)
        except ValueError as error:
            expected += [
                str(error)
                .replace("`", "")
                .replace("'off'", "off")
                .replace("'messages'", "messages")
            ] * 2
            continue
        prompt = model._conversation(MESSAGES, options).ids
        expected += [
            {"reasoning_content": reply.reasoning_content, "content": reply, "prompt": prompt}
        ] * 2
    request = {"file": LLAMA, "messages": MESSAGES, "cases": cases}
    assert script(copy_package(tmp_path / "web"), CODE, request) == expected
