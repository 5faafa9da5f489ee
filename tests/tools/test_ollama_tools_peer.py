"""Tools in the real Ollama: its prompts beside those of transformers, and the calls that it reads from a reply."""

import copy
import json
import urllib.error

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from collators.chat.jinja import set_defaults
from tests.collators.test_harmony import dated, final
from tests.support import llama_cpp
from tests.support.gguf_models import CONFIGS, export_gguf, write_model
from tests.support.templates import tokenizer_for

pytestmark = pytest.mark.peer


def tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(name, **arguments):
    return {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": arguments}}


def say(role, content="", *calls, **more):
    reply = {"tool_call_id": "a1b2c3d4e"} if role == "tool" else {}
    return {"role": role, "content": content} | ({"tool_calls": list(calls)} if calls else {}) | reply | more


STOP = {"type": "object", "properties": {"town": {"type": "string"}, "hours": {"type": "number"}}, "required": ["town"]}
TOOLS = [
    tool(
        "book_trip",
        'Books a <trip> & says "done"; 旅行\xa0🙂\n\\ {{ .System }}',
        ["to", "days"],
        to={"type": "string", "description": "Where to"},
        days={"type": "integer"},
        by={"type": "string", "enum": ["rail", "air"], "description": "How"},
        card={"type": "object", "properties": {"owner": {"type": "string"}, "limit": {"type": ["number", "null"]}}},
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        stops={"type": "array", "items": STOP},
    ),
    tool("now", "Tells the time.", []),
    {"type": "function", "function": {"name": "ping"}},
]
BOOKING = call(
    "book_trip", to='Köln <"Hbf">\n\x01', days=3, card={"limit": 2.5, "ok": False}, note=None, stops=[[], {}]
)
NOW, QUESTION = call("now"), say("user", " Go to Köln.\n")
ROUND = [QUESTION, say("assistant", "", BOOKING), say("tool", '{"ok": "<yes>"}\n')]
CHATS = [
    [QUESTION],
    [say("system", "Be brief. "), QUESTION],
    [say("system", "Be brief."), *ROUND],
    [*ROUND, say("assistant", "", NOW), say("tool", "noon"), say("assistant", "Booked."), say("user", "Again!")],
    [*ROUND, say("assistant", "Booked."), *ROUND, say("assistant", "I'll look.", NOW), say("tool", "noon")],
]
PARALLEL = [QUESTION, say("assistant", "", BOOKING, NOW), say("tool", "done"), say("tool", "noon")]
THOUGHT = {"thinking": "A train, then.", "reasoning_content": "A train, then."}
THINKING = [QUESTION, say("assistant", "Yes.", **THOUGHT), QUESTION, say("assistant", "", NOW, **THOUGHT), ROUND[2]]
# As in Mistral 7B v0.3 and NeMo, the tools come before the last question, and calls and results have ids.
WITH_IDS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "[TOOLS]{{ tools | tojson }}{% endif %}"
    "[INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ']' if loop.last else ', ' }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} for {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
NAMES = ["qwen2_5", "qwen3", "qwen3_off", "qwen3_thinking_2507", "llama3_1", "llama3_2", "olmo3_instruct"]
NAMES += ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "mistral_medium_3_5", "mistral_ids", "ministral3"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with llama_cpp.ollama(tmp_path_factory.mktemp("ollama")) as create:
        yield create


def replying_model(folder, tokenizer, reply):
    """A model that answers any prompt with `reply`, which becomes one token, and then stops."""
    tokenizer.add_tokens([reply])
    write_model(folder, CONFIGS["linear"] | {"tie_word_embeddings": False, "max_position_embeddings": 8192}, tokenizer)
    arrays = load_file(folder / "model.safetensors")
    arrays = {name: np.full_like(array, "norm" in name) for name, array in arrays.items()}
    embedding, head, token = arrays["model.embed_tokens.weight"], arrays["lm_head.weight"], len(tokenizer) - 1
    embedding[:, 0], embedding[token, :2] = 1, (0, 1)
    head[token, 0] = head[tokenizer.eos_token_id, 1] = 10
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.long_except("qwen3", "llama3_1")
@pytest.mark.parametrize("name", NAMES)
def test_ollama_builds_the_prompts_of_training_and_reads_a_call_back(name, ollama, tmp_path):
    tokenizer = copy.deepcopy(tokenizer_for(name.removesuffix("_off"), WITH_IDS if name == "mistral_ids" else None))
    set_defaults(tokenizer, {"enable_thinking": False} if name.endswith("_off") else {})
    bos = tokenizer.bos_token * name.startswith(("llama", "mistral", "ministral"))

    def render(chat, tools=TOOLS, prompt=True, **more):
        more["date_string"] = "26 Jul 2024"  # This is the default date of training.
        return tokenizer.apply_chat_template(chat, tools, add_generation_prompt=prompt, tokenize=False, **more)

    thinks = name in ("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6")
    wanted = call("book_trip", to="Ulm <Hbf>", days=3)
    whole = render([QUESTION, say("assistant", "", wanted, **THOUGHT if thinks else {})], prompt=False)
    reply = whole.removeprefix(render([QUESTION])).partition(tokenizer.eos_token)[0].partition("<|im_end|>")[0]
    outcome = export_gguf(replying_model(tmp_path / "model", tokenizer, reply), tmp_path / "a.gguf").succeeded()
    assert "The Modelfile has tools" in outcome.out
    send = ollama(tmp_path / "a.Modelfile")

    def theirs(chat, tools=TOOLS, **more):
        return bos + send(chat, tools=tools, _debug_render_only=True, **more)["_debug_info"]["rendered_template"]

    for chat in [*CHATS, *[PARALLEL] * (not name.startswith("llama")), *[THINKING] * thinks]:
        assert theirs(chat) == render(chat)
    for chat in (CHATS[1], [QUESTION, say("assistant", "", NOW), *CHATS[3][-3:]], [say("assistant", "Hi."), QUESTION]):
        if chat[0]["role"] != "assistant" or name.startswith("qwen"):
            assert theirs(chat, None) == render(chat, None)
    assert theirs(ROUND, think=False) == render(ROUND, enable_thinking=False)
    answer = send([QUESTION], tools=TOOLS[:2])["message"]
    assert [(each["function"]["name"], each["function"]["arguments"]) for each in answer["tool_calls"]] == [
        ("book_trip", wanted["function"]["arguments"])
    ]
    assert (answer["content"], answer.get("thinking", "").strip()) == ("", THOUGHT["thinking"] * thinks)
    trained = say("assistant", "", wanted | {"id": answer["tool_calls"][0]["id"]}, **THOUGHT if thinks else {})
    assert theirs([QUESTION, answer, ROUND[2]]) == render([QUESTION, trained, ROUND[2]])


def test_ollama_refuses_tools_that_the_modelfile_cannot_write(ollama, tmp_path):
    model = write_model(tmp_path / "model", CONFIGS["linear"], tokenizer_for("qwen3_coder"))
    assert "does not write a tool's definition as JSON" in export_gguf(model, tmp_path / "a.gguf").succeeded().err
    send = ollama(tmp_path / "a.Modelfile")
    for request, cause in (({"tools": TOOLS}, "does not support tools"), ({}, "cannot write calls of tools")):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            send(ROUND, **request)
        assert cause in json.load(refusal.value)["error"]


def test_ollama_reads_the_channels_of_gpt_oss_and_refuses_tools(ollama, tmp_path):
    tokenizer = copy.deepcopy(dated())
    set_defaults(tokenizer, {"reasoning_effort": "low"})
    model = replying_model(tmp_path / "model", tokenizer, final("Yes.", "A train, then.").removesuffix("<|return|>"))
    assert "The Modelfile has no tools" in export_gguf(model, tmp_path / "a.gguf").succeeded().err
    send = ollama(tmp_path / "a.Modelfile")
    answer = send([QUESTION])["message"]
    assert (answer["thinking"], answer["content"]) == ("A train, then.", "Yes.")
    for chat in (*CHATS[:2], [QUESTION, answer, QUESTION]):
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert send(chat, _debug_render_only=True)["_debug_info"]["rendered_template"] == expected
    for chat, request in (([QUESTION], {"tools": TOOLS}), (ROUND, {})):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            send(chat, **request)
        assert "cannot write calls of tools" in json.load(refusal.value)["error"]
