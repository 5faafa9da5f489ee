"""All that a row, a folder or a model folder holds is used or named. Seen as a user does, through `tools.preview`."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import tools.preview
from tests.support import tiny
from tests.support.runs import call

USER, ASSISTANT = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
PROMPT = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
PLAIN = {"prompt": "hi", "completion": "yo"}
PAIR = {"prompt": "hi", "chosen": "yo", "rejected": "no"}


@pytest.fixture
def preview(tiny_model, tmp_path):
    def preview(content, *overrides, name="rows.jsonl", recipe="sft"):
        if content is not None:
            text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
            (tmp_path / name).write_text(text)
        data = f"data.dataset.path={tmp_path / name}", "data.shuffle=false"
        return call(tools.preview.main, [f"name={recipe}", f"initialization={tiny_model}", *data, *overrides, "--json"])

    return preview


def examples(outcome):
    return [(each["input_ids"], each["weights"]) for each in map(json.loads, outcome.succeeded().out.splitlines())]


def exchanges(*texts):
    spelt = (tiny.spell_out([USER | {"content": prompt}, ASSISTANT | {"content": answer}]) for prompt, answer in texts)
    return [(tokens, list(map(float, mask))) for tokens, mask in spelt]


def table(*rows, delimiter=","):
    lines = []
    csv.writer(type("Sink", (), {"write": staticmethod(lines.append)}), delimiter=delimiter).writerows(rows)
    return "".join(lines)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"Training": 0}, {"masked": True}])
def test_a_flagged_turn_carries_no_loss(preview, flag):
    wrong = ASSISTANT | {"content": "48"}
    ((tokens, weights),) = examples(preview([{"messages": [USER, wrong | flag, USER, ASSISTANT | {"loss": True}]}]))
    assert [token for token, weight in zip(tokens, weights, strict=True) if weight] == [*b"yo", tiny.END]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([USER | {"train": True}, ASSISTANT], "loss_on=all"),
        ([USER, ASSISTANT | {"loss": 0.5}], "true or false"),
        ([USER, ASSISTANT | {"content": [{"text": "a", "train": False}, {"text": "b"}]}], "whole turns"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(preview, messages, cause):
    preview([{"messages": messages}]).failed_with("line 1", cause)


@pytest.mark.parametrize(
    "verdict",
    [
        {"label": False},
        {"label": "False"},
        {"label": 0},
        {"kto_tag": False},
        {"label": "No"},
        {"is_correct": False},
        {"wrong": 1},
        {"verdict": "incorrect"},
    ],
)
def test_an_answer_labelled_bad_is_refused_with_ways_out(preview, verdict):
    rows, (name,) = [PLAIN | {"label": True}, PLAIN | {"completion": "bad"} | verdict], verdict
    preview(rows).failed_with("line 2", "skip_bad_rows=true", f"ignore_columns=[{name}]")
    assert examples(preview(rows, "data.collator.skip_bad_rows=true")) == exchanges(("hi", "yo"))
    assert len(examples(preview(rows, f"data.dataset.ignore_columns=[{name}]"))) == 2


def test_a_context_is_part_of_the_prompt(preview):
    rows = [{"question": "Who?", "context": "Ann.", "answer": "A"}, PLAIN | {"context": "hi"}, PLAIN | {"context": ""}]
    assert examples(preview(rows)) == exchanges(("Who?\n\nAnn.", "A"), ("hi", "yo"), ("hi", "yo"))
    mapped = preview([PLAIN | {"passage": "P"}], "data.dataset.columns={context:passage,prompt:prompt}")
    assert examples(mapped) == exchanges(("hi\n\nP", "yo"))
    with_context, joined = PAIR | {"context": "P"}, PAIR | {"prompt": "hi\n\nP"}
    assert examples(preview([with_context], recipe="dpo")) == examples(preview([joined], recipe="dpo"))


QUESTION = {"question": "Which town is it?", "answer": "Bergen"}


@pytest.mark.parametrize(
    ("row", "recipe", "name"),
    [
        (QUESTION | {"passage": "Per sails from Bergen."}, "sft", "passage"),
        (QUESTION | {"choices": ["Bergen", "Bodø"]}, "sft", "choices"),
        (QUESTION | {"options": [4, 5]}, "sft", "options"),
        (QUESTION | {"A": "Bergen", "B": "Bodø"}, "sft", "b"),
        (QUESTION | {"background": "Per sails from Bergen."}, "kto", "background"),
        (QUESTION | {"背景": "他从卑尔根出发去航海"}, "sft", "背景"),
        (QUESTION | {"article": "Per sails from Bergen."}, "grpo", "article"),
        (QUESTION | {"rationale": "it rains"}, "sft", "rationale"),
        (QUESTION | {"rationale": "it rains"}, "horizon", "rationale"),
        ({"task": "Name the capital", "input": "Peru", "output": "Lima"}, "sft", "task"),
        ({"instruction": "Shorten it.", "source": "A very long text.", "output": "Short."}, "sft", "source"),
        ({"Instructions": "Translate", "Input": "x", "Output": "y"}, "sft", "instructions"),
        ({"text": "A very long text.", "summary": "It is short."}, "sft", "summary"),
        (PLAIN | {"context": ["x", "y"]}, "sft", "context"),
        (PAIR | {"document": "x"}, "dpo", "document"),
        (QUESTION | {"passage": "In Q1/Q2 he sailed, see example.com"}, "sft", "passage"),
        (QUESTION | {"topic": "Where does Per sail from in the spring"}, "sft", "topic"),
        (QUESTION | {"metadata": {"passage": "Per sails from Bergen."}}, "sft", "metadata"),
    ],
)
def test_a_column_that_the_example_needs_stops_the_run_with_the_keys_to_set(preview, row, recipe, name):
    extra = ["trainer.rewards=[exact]"] * (recipe == "grpo")
    rows = [row | {"label": True} if recipe == "kto" else row] * 8
    preview(rows, *extra, recipe=recipe).failed_with("line 1", f"`{name}`", "data.dataset.columns=", "ignore_columns=")
    assert examples(preview(rows, *extra, f"data.dataset.ignore_columns=['{name}']", recipe=recipe))


@pytest.mark.parametrize(
    ("row", "recipe"),
    [
        (
            QUESTION | {"id": "a b c d e f", "source": "Wall Street Journal", "task": "natural language inference"},
            "sft",
        ),
        (QUESTION | {"tags": ["Towns of the north."], "votes": 3, "page": "https://a.b/c d", "batch": "b-2"}, "sft"),
        (QUESTION | {"text": "### Which town is it?\n### Bergen", "title": "Which town"}, "sft"),
        (QUESTION | {"choices": ["Bergen"], "meta": {"note": "This is a remark."}, "is_correct": True}, "sft"),
        (PLAIN | {"chosen": "A polite answer.", "rejected": "A rude answer."}, "sft"),
        (PAIR | {"output": "The first answer.", "rationale": "The first is better."}, "dpo"),
        ({"messages": [USER, ASSISTANT], "passage": "Per sails from Bergen."}, "sft"),
        ({f"episode_0{n}": [USER, ASSISTANT] for n in range(8)} | {"hint": "Think of rain."}, "horizon"),
        ({"text": "x", "abstract": "It is about x."}, "pretrain"),
    ],
)
def test_any_other_column_stops_nothing_and_is_named_once(preview, row, recipe):
    error = preview([row] * 3, recipe=recipe).succeeded().err
    assert (error.count("Not read"), error.count("warning")) == (1, 0)


def test_the_parts_of_a_task_are_used_by_themselves_or_by_the_key(preview):
    assert examples(preview([{"prompt": "Shout", "input": "out", "output": "OUT"}])) == exchanges(
        ("Shout\n\nout", "OUT")
    )
    assert examples(preview([{"prompt": "Shout: out", "input": "out", "output": "O"}])) == exchanges(
        ("Shout: out", "O")
    )
    row = PLAIN | {"passage": "P", "choices": ["x", 2], "why": "so"}
    outcome = preview([row], "data.dataset.columns={context:[passage,choices],reasoning_content:why}")
    ((tokens, weights),) = exchanges(("hi\n\nP\n\nx\n2", "<think>\nso\n</think>\n\nyo"))
    assert examples(outcome) == [(tokens[:-1], weights[:-1])]  # a served answer ends before the separator


def test_a_message_field_that_is_not_rendered_stops_the_run_if_it_holds_text(preview):
    rows = [{"messages": [USER | {"name": "Ann", "attachment": "The report says so."}, ASSISTANT]}]
    preview(rows).failed_with("line 1", "`attachment`", "ignore_columns=[attachment]")
    assert examples(preview(rows, "data.dataset.ignore_columns=[attachment]")) == exchanges(("hi", "yo"))


def test_bookkeeping_gets_one_quiet_line_and_what_is_read_or_ignored_none(preview, tmp_path):
    error = preview([PLAIN | {"id": 7, "source": "web", "created_at": "now"}]).succeeded().err
    assert "Not read  the columns `created_at`, `id`, `source`\n" in error
    assert "warning" not in error
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.thinking }}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    row = {"messages": [USER, ASSISTANT | {"thinking": "hm"}], "system": "s", "extra": "x"}
    outcome = preview([row], f"data.collator.chat_template={template}", "data.dataset.ignore_columns=[Extra]")
    assert "Not read" not in outcome.succeeded().err


def test_a_run_names_at_its_start_what_the_first_rows_hold_and_later_the_rest(sft):
    rows = [PLAIN | {"id": 1, "batch": "x"}] * 1000 + [PLAIN | {"late": "x"}] * 600
    sft.data = tiny.write_rows(sft.data, rows)
    outcome = sft.train("data.shuffle=false", "data.skip_batches=249", "trainer.max_steps=4").succeeded()
    assert "Not read   the columns `batch`, `id`\n" in outcome.out
    assert [(outcome.out + outcome.err).count(f"`{name}`") for name in ("id", "batch", "late")] == [1, 1, 1]
    assert "Not read in update 2: the column `late`" in outcome.out


@pytest.mark.parametrize("ending", ["", "<|im_end|>", "<|im_end|>\n"])
def test_a_template_that_is_written_into_the_row_is_applied_once(preview, ending):
    rows = [{"prompt": prompt, "completion": f"yo{ending}"} for prompt in (PROMPT, "hi")]
    assert examples(preview(rows)) == exchanges(("hi", "yo")) * 2
    pair = {"prompt": PROMPT, "chosen": f"yo{ending}", "rejected": f"no{ending}"}
    assert examples(preview([pair], recipe="dpo")) == examples(preview([PAIR], recipe="dpo"))


@pytest.mark.parametrize("prompt", ["<s>[INST] hi [/INST]", "<|im_start|>user\nhi<|im_end|>\n"])
def test_another_template_in_the_row_is_refused_with_the_key_that_takes_it(preview, prompt):
    row = {"prompt": prompt, "completion": "yo<|endoftext|>\n"}
    preview([row]).failed_with("line 1", "data.collator.chat_template=none")
    ((tokens, weights),) = examples(preview([row], "data.collator.chat_template=none"))
    assert (tokens[-3:], sum(weights)) == ([*b"yo", 256], 3)


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda messages: str(np.array(messages))])
def test_messages_in_a_cell_are_messages(preview, spell):
    content = table(["prompt", "completion"], [spell([USER]), spell([ASSISTANT])], ["hi", spell(ASSISTANT)])
    assert examples(preview(content, name="rows.csv")) == exchanges(("hi", "yo")) * 2
    assert examples(preview(table(["messages"], [spell([USER, ASSISTANT])]), name="rows.csv")) == exchanges(
        ("hi", "yo")
    )
    answers = [spell([USER, ASSISTANT | {"content": text}]) for text in ("yo", "no")]
    pairs = preview(table(["prompt", "chosen", "rejected"], ["hi", *answers]), name="rows.csv", recipe="dpo")
    assert examples(pairs) == examples(preview([PAIR], recipe="dpo"))


def test_an_answer_that_is_json_stays_text_and_broken_messages_are_refused(preview):
    listed, people = json.dumps([ASSISTANT]), '[{"role": "manager", "name": "Ann"}]'
    assert examples(preview([PLAIN | {"completion": listed}])) == exchanges(("hi", listed))
    assert examples(preview(table(PLAIN, ["hi", people]), name="rows.csv")) == exchanges(("hi", people))
    preview(table(PLAIN, ["hi", listed[:-3]]), name="rows.csv").failed_with("line 2", "neither JSON nor")


def test_nan_is_absent_and_numbers_are_as_typed(preview):
    content = (
        '{"instruction":"a","input":NaN,"output":3.10}\n{"question":1e3,"answer":1.50}\n'
        '{"messages":[{"role":"user","content":"b","tool_calls":NaN},{"role":"assistant","content":2.50}]}\n'
    )
    assert examples(preview(content)) == exchanges(("a", "3.10"), ("1e3", "1.50"), ("b", "2.50"))
    preview('{"prompt":"a","completion":NaN}\n').failed_with("line 1", "missing or null")


STRAY = 'prompt\tcompletion\nsay it\t"Hello there\nsecond\trow\nsize\ta screen of 12"\nlast\tone\n'


@pytest.mark.parametrize("streaming", [False, True])
def test_quotes_between_tabs(preview, streaming):
    def read(content, *overrides):
        return preview(content, f"data.dataset.streaming={streaming}", *overrides, name="rows.tsv")

    read(STRAY).failed_with("line 2", "data.dataset.quoted=false")
    assert examples(read(STRAY, "data.dataset.quoted=false")) == exchanges(
        *(line.split("\t") for line in STRAY.splitlines()[1:])
    )
    assert len(examples(read(STRAY, "data.dataset.quoted=true"))) == 2
    bare = [("who", '"Hello" he said'), ("open", '"never closed'), ("b", "c")]
    assert examples(read("".join("\t".join(row) + "\n" for row in [PLAIN, *bare]))) == exchanges(*bare)
    quoted = [("a", 'two\nlines, "quoted"'), ("code", "if x:\n\treturn")]
    assert examples(read(table(PLAIN, *quoted, delimiter="\t"))) == exchanges(*quoted)
    assert [bytes(tokens[:-1]) for tokens, _ in examples(read("text\nHello, world\nplain\n"))] == [
        b"Hello, world",
        b"plain",
    ]


def test_the_header_of_a_joined_file_is_no_row(preview):
    joined = "prompt,completion\na,b\n\ufeffprompt,completion\r\nc,d\n"
    assert examples(preview(joined, name="rows.csv")) == exchanges(("a", "b"), ("c", "d"))
    preview("text\na\ntext\nb\n", name="rows.csv").failed_with("line 3", "repeats the header")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_under_the_wrong_ending_is_told_to_be_renamed(preview, indent):
    preview(json.dumps([PLAIN, PLAIN], indent=indent)).failed_with("rename it to .json")


def test_the_rows_of_gemini_and_of_openais_pairs(preview):
    system, turns = {"role": "system", "content": "Be brief."}, [("user", "hi"), ("model", "yo")]
    gemini = {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [{"role": role, "parts": [{"text": text}]} for role, text in turns],
    }
    outcome = preview([gemini])
    assert examples(outcome) == examples(preview([{"messages": [system, USER, ASSISTANT]}]))
    assert "Not read" not in outcome.err
    outputs = {"preferred_output": [ASSISTANT], "non_preferred_output": [ASSISTANT | {"content": "no"}]}
    pairs = preview([{"input": {"messages": [system, USER]}} | outputs], recipe="dpo")
    assert examples(pairs) == examples(preview([PAIR | {"system": "Be brief."}], recipe="dpo"))


def test_geminis_function_calls_are_tool_calls(preview, tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls or '' }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    function, arguments = {"name": "f", "description": "d"}, {"x": 1}
    parts = [("user", {"text": "hi"}), ("model", {"functionCall": {"name": "f", "args": arguments}})]
    parts += [("user", {"functionResponse": {"name": "f", "response": {"y": 2}}}), ("model", {"text": "yo"})]
    gemini = {
        "contents": [{"role": role, "parts": [part]} for role, part in parts],
        "tools": [{"functionDeclarations": [function]}],
    }
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    messages = [USER, asked, {"role": "tool", "content": '{"y": 2}'}, ASSISTANT]
    rows = [gemini, {"messages": messages, "tools": [{"type": "function", "function": function}]}]
    first, second = examples(preview(rows, f"data.collator.chat_template={template}"))
    assert first == second


def test_the_other_files_of_a_folder_are_named(preview, tmp_path):
    for name in ("chats.jsonl", "training notes.jsonl", "test.jsonl", "README.md", ".cache/x.jsonl"):
        tiny.write_rows(tmp_path / "data [1]" / name, [PLAIN])
    preview(None, name="data [1]").failed_with("has chats.jsonl, whose name puts it in no split", "data_files")
    (tmp_path / "data [1]" / "chats.jsonl").unlink()
    outcome = preview(None, name="data [1]")
    assert len(examples(outcome)) == 1
    assert "Not read  the files `README.md`, `test.jsonl`\n" in outcome.err


@pytest.mark.parametrize("on_the_hub", [False, True])
def test_an_adapter_or_other_weights_beside_a_model_are_named(preview, tiny_model, tmp_path, hub, on_the_hub):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    for name in ("adapter_config.json", "training_args.bin", "pytorch_model.bin"):
        (model / name).write_text("{}")
    for name in ("adapter_model.safetensors", "model-00001-of-00002.safetensors"):
        save_file({"x": np.zeros(1)}, model / name)
    hub.add("someone/adapted", model)
    named = f"initialization={'someone/adapted' if on_the_hub else model}"
    preview([PLAIN], named).failed_with("both a whole model and a PEFT adapter", "initialization_base")
    error = preview([PLAIN], named, "initialization_base=none").succeeded().err
    assert "`adapter_model.safetensors`, `model-00001-of-00002.safetensors`, `pytorch_model.bin`" in error
    preview([PLAIN], named, f"initialization_base={tiny_model}").failed_with("adapter_config.json", "peft_type")
    (model / "config.json").unlink()
    preview([PLAIN], f"initialization={model}").failed_with("adapter_config.json", "peft_type")


def test_a_tokenizer_model_alone_loads(preview, tiny_model, tmp_path):
    import sentencepiece

    (model := tmp_path / "model").mkdir()
    shutil.copy(tiny_model / "config.json", model)
    lines = ["the red hen sat on the green mat", "up and down the blue hill they went"] * 9
    with (model / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 50, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **options)
    ((tokens, _),) = examples(preview([{"text": "the hen went down"}], f"initialization={model}"))
    pieces = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model"))
    assert [token for token in tokens if token != pieces.bos_id()] == [*pieces.encode("the hen went down"), 2]


def test_the_input_of_an_instance_is_part_of_a_prompt(preview):
    row = {"instruction": "Shout", "instances": [{"input": "out", "output": "OUT"}]}
    ((tokens, _),) = examples(preview([row], "trainer.rewards=[exact]", recipe="grpo"))
    assert bytes(token for token in tokens if token < 256) == b"user\nShout\n\nout\nassistant\n"


def test_a_column_that_alone_tells_equal_prompts_apart_is_needed(preview):
    rows = [
        {"prompt": "Shout it.", "word": word, "batch": f"b{n}", "completion": word.upper()}
        for n, word in enumerate("xyz")
    ]
    preview(rows).failed_with("all have the same prompt", "columns={context:word}")
    assert len(examples(preview(rows, "data.dataset.ignore_columns=[word]"))) == 3
