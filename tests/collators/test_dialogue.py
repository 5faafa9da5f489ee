"""Turns and what follows them, on published templates. transformers' own rendering gives the expected texts."""

import copy
import functools
import inspect
import json
import re
from datetime import date

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from collators.chat.dialogue import Dialogue
from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from horizonlm import UserError
from tests.support import rollouts, tiny
from tests.support.episodes import EpisodeRun
from tests.support.templates import published, tokenizer_for
from trainers.episodes.calling import Caller
from trainers.episodes.episode import Episode
from trainers.episodes.toolbox import Toolbox

MAIN = ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma4"]
OTHERS = ["qwen3_5_nothink", "qwen3_coder", "llama3_2", "gemma4_v10", "olmo3_instruct", "mistral_large_4"]
OTHERS += ["ministral3", "qwen3_coder_next"]
QUESTION = {"role": "user", "content": "the question"}
ARGUMENTS = {"text": 'a "b",\n  (c)', "times": 2, "parts": ["x", "y"]}
THOUGHTS = {
    "qwen3": "<think>\nmy plan\n</think>\n\n",
    "qwen3_5_think": "my plan\n</think>\n\n",
    "gemma4": "<|channel>thought\nmy plan\n<channel|>",
}
AFTER_A_RESULT = {
    "qwen2_5": "\n<|im_start|>user\n<tool_response>\nR\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    "llama3_1": '<|start_header_id|>ipython<|end_header_id|>\n\n"R"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n',  # noqa: E501
    "gemma4": 'response:repeat{value:<|"|>R<|"|>}<tool_response|>',
}
AFTER_A_RESULT |= {"qwen3": AFTER_A_RESULT["qwen2_5"], "qwen3_5_think": AFTER_A_RESULT["qwen2_5"] + "<think>\n"}


def repeat(text: str, times: int = 1, parts: list[str] | None = None) -> str:
    """Repeat a text.

    Args:
        text: What to repeat.
        times: How often.
        parts: Unused.
    """
    repeat.calls.append((text, times, parts))
    return text * times


class Replier:
    def reset(self):
        pass

    def step(self, text):
        return f"You said {text}", 1, False


class Family:
    """It plays episodes in which the turns are given."""

    def __init__(self, name, template=None):
        self.name, self.tokenizer = name, copy.deepcopy(tokenizer_for(name, template))
        # As in the families' own tokenizers, these are tokens, and Qwen's are not special ones.
        own = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
        self.tokenizer.add_tokens(own if name.startswith("qwen") else ["[ARGS]"] if name.startswith("mistral") else [])
        self.template = ChatTemplate(self.tokenizer, date(2024, 7, 26), name)
        self.toolbox = Toolbox([repeat], {None: Replier}, Caller(4, 60))
        self.dialogue = Dialogue(self.tokenizer, self.template, (), self.toolbox.all_schemas)

    def rendered(self, *messages, prompt=True):
        settings = {"tools": [repeat], "tokenize": False, "add_generation_prompt": prompt}
        return self.tokenizer.apply_chat_template([QUESTION, *messages], **settings)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def calling(self, *every, thought=""):
        """The text of a turn with these calls, as the template writes it."""
        whole = self.rendered(call_message(*every), prompt=False).rstrip()
        starts = ("<tool_call>", '{"name"', "<|tool_call>", "<function_calls>", "[TOOL_CALLS]")
        turn = whole.rpartition(QUESTION["content"])[2]
        thought = thought or ("</think>\n\n" if self.rendered().endswith("<think>\n") else "")
        return thought + turn[min(turn.index(each) for each in starts if each in turn) :]

    def play(self, *turns, room=1000, is_cut=False, max_turns=None):
        """Returns the tokens after each turn, and the transcript."""
        repeat.calls, episode = [], Episode(self.toolbox, self.dialogue, None, "row 1", max_turns)
        self.toolbox.caller.wait_for(episode.reset({}))
        text, following = self.encode(self.rendered()), []
        for turn in (self.encode(each) if isinstance(each, str) else each for each in turns):
            following.append(self.toolbox.caller.wait_for(episode.answer(text, turn, is_cut, room)))
            text = text + turn + (following[-1] or [])
        return following, episode.transcript


family_of = functools.cache(Family)


def call_message(*every):
    calls = [{"type": "function", "function": {"name": "repeat", "arguments": each}} for each in every]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text):
    return {"role": "tool", "name": "repeat", "content": text}


@pytest.fixture(params=MAIN)
def family(request):
    return family_of(request.param)


@pytest.mark.parametrize("name", MAIN + OTHERS)
def test_calls_arrive_typed_and_their_results_follow_as_the_template_writes_them(name):
    family, every = family_of(name), [ARGUMENTS, {"text": "7"}][: 1 if name.startswith("llama") else 2]
    (following,), transcript = family.play(family.calling(*every))
    assert sorted(repeat.calls, key=str) == sorted([tuple(ARGUMENTS.values()), ("7", 1, None)][: len(every)], key=str)
    messages = [call_message(*every), *(result(each["text"] * each.get("times", 1)) for each in every)]
    assert transcript.messages == messages
    text = family.tokenizer.decode(following)
    assert any(family.rendered(*messages).endswith(stop + text) for stop in family.template.stop_tokens)
    assert text.count("(c)") == 2


def test_tokens_that_no_tokenizer_would_choose_change_nothing_after_them(family):
    """Trap 1. Nothing is tokenised again, so a turn of single bytes gets the same reply as the usual tokens."""
    usual = family.encode(family.calling({"text": "the answer is here"}))
    added, pieces = family.tokenizer.added_tokens_decoder, family.tokenizer.convert_ids_to_tokens(usual)
    split = [[piece] if token in added else list(piece) for token, piece in zip(usual, pieces, strict=True)]
    odd = family.tokenizer.convert_tokens_to_ids([each for piece in split for each in piece])
    assert len(odd) > len(usual)
    assert family.encode(family.tokenizer.decode(odd)) == usual
    (found, transcript), (expected, usual_transcript) = family.play(odd), family.play(usual)
    assert (found, transcript.messages) == (expected, usual_transcript.messages)
    assert repeat.calls == [("the answer is here", 1, None)]


def test_a_template_that_drops_old_thoughts_repeats_no_turn(family):
    """Trap 2. Rendering again would change the earlier text, which a difference of two renderings then repeats."""
    thought, end = THOUGHTS.get(family.name, ""), family.template.end_of_turn
    turns = family.calling({"text": "R"}, thought=thought), f"{thought}first{end}", f"{thought}second{end}"
    following, transcript = family.play(*turns)
    texts = list(map(family.tokenizer.decode, following))
    assert [each["content"] for each in transcript.messages[1:]] == [
        "R",
        "first",
        "You said first",
        "second",
        "You said second",
    ]
    assert [each.get("reasoning_content") for each in transcript.messages[::2]] == ["my plan" if thought else None] * 3
    plain = family.rendered({"role": "assistant", "content": "ANSWER"}, {"role": "user", "content": "You said first"})
    assert texts[1] == plain.partition(f"ANSWER{end}")[2]
    assert texts[2] == texts[1].replace("first", "second")
    if family.name.startswith("qwen3"):
        assert family.rendered(*transcript.messages[:2]).count("my plan") == 1
        assert "my plan" not in family.rendered(*transcript.messages)


def test_step_gets_no_thought_where_there_are_no_tools_or_the_thought_is_never_closed():
    for name, thought in THOUGHTS.items():
        family = family_of(name)
        dialogue, end = Dialogue(family.tokenizer, family.template, (), []), family.template.end_of_turn
        opening = dialogue.opening(family.encode(family.rendered()))
        for text, content in ((f"{thought}yes", "yes"), (thought.partition("plan")[0] + "plan", "")):
            message = dialogue.read(family.encode(text + end), opening, [])
            assert message == {"role": "assistant", "content": content, "reasoning_content": "my plan"}


def test_the_seam_has_what_is_never_sampled_and_not_the_stop_token_again(family):
    """Trap 3. Qwen's line break follows its stop token, and Gemma's result opens with one and names the tool."""
    turn = family.encode(family.calling({"text": "R"}))
    assert family.play(turn)[0] == [family.encode(AFTER_A_RESULT[family.name])]
    if family.name != "llama3_1":  # A stop string has ended this turn, so the stop token is given.
        assert family.play(turn[:-1])[0] == [turn[-1:] + family.encode(AFTER_A_RESULT[family.name])]


def write_caller(folder, family):
    """Write a model that draws a letter, the end of its turn, or the first token of a call, whose rest then follows."""
    tokenizer, stops = copy.deepcopy(family.tokenizer), family.template.stop_tokens
    text = family.calling({"text": 7}).removesuffix(stops[-1])  # Around a string, Gemma would write one token twice.
    pieces = [each for each in re.split(r"(</think>|<[/|]?tool_call\|?>)", text) if each.strip()]
    tokenizer.add_tokens([max(pieces, key=len)])
    letter, end, *call = tokenizer.convert_tokens_to_ids(["x", stops[0], *pieces, stops[-1]])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    tiny.write_model(folder, eos_token_id=end, tie_word_embeddings=False, **sizes)
    tokenizer.save_pretrained(folder)
    tensors, places = load_file(folder / "model.safetensors"), np.arange(1, len(call))
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    embedding[:, 0], embedding[call[:-1], 0], embedding[call[:-1], places] = 1000, 0, 1000
    tensors["model.norm.weight"][:], head[:], head[:, 0] = 1, 0, -9
    head[[letter, call[0], end], 0], head[call[1:], places] = (0.2, 0.2, 0), 9
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, len(call)


def test_results_count_in_neither_the_loss_nor_the_lengths_and_nor_does_a_cut_episode(family, tmp_path):
    """Trap 4. In a first update each ratio is 1, so the loss is minus the mean advantage of the trained tokens."""
    model, call_length = write_caller(tmp_path / "model", family)
    run = EpisodeRun.within(tmp_path, model)
    given = family.encode(AFTER_A_RESULT[family.name].replace("R", "7"))
    run.rewards.write_text(f"{run.rewards.read_text()}\n{inspect.getsource(repeat)}\nrepeat.calls = []\n")
    limit = call_length + len(given) + 2  # Some second turns fit, and some do not.
    sizes = "data.collator.max_length=1280", "trainer.micro_batch_tokens=1280", "trainer.global_batch_size=8"
    keys = "trainer.tools=[@repeat]", "trainer.rewards=[@results]", "trainer.mask_truncated_completions=true"
    run.train(*sizes, *keys, f"data.collator.max_completion_length={limit}", "trainer.max_steps=1").succeeded()
    lines, (metrics,) = run.rollouts(), run.metrics()
    result_text = "".join(map(chr, given))
    texts = ["".join(map(chr, line["completion_ids"])) for line in lines]
    sampled = np.array([len(text.replace(result_text, "")) for text in texts])
    stops = family.tokenizer.convert_tokens_to_ids(family.template.stop_tokens)
    is_whole = np.array([line["completion_ids"][-1] in stops for line in lines])
    assert {whole for whole, text in zip(is_whole, texts, strict=True) if result_text in text} == {True, False}
    assert metrics["completions/mean_length"] == pytest.approx(sampled.mean())
    advantages = rollouts.advantages([line["reward"] for line in lines], "group")
    assert metrics["loss"] == pytest.approx(-np.average(advantages, weights=sampled * is_whole), rel=1e-3)


def test_a_result_is_dropped_whole_unless_it_fits(family):
    """Trap 5. Its tokens count once, before anything more is sampled."""
    turn, size = family.calling({"text": "R"}), len(family.encode(AFTER_A_RESULT[family.name]))
    (fitting,), transcript = family.play(turn, room=size)
    assert (len(fitting), len(transcript.messages), transcript.is_unfinished) == (size, 2, False)
    for text, room in ((turn, size - 1), (family.calling({"text": "R", "times": 10**7}), 1000)):
        following, transcript = family.play(text, room=room)
        assert (following, len(transcript.messages), transcript.is_unfinished) == ([None], 1, True)
        assert transcript.answer == ""


def test_a_call_that_is_cut_short_or_has_no_turn_left_is_not_run(family):
    turn = family.encode(family.calling(ARGUMENTS))
    for kept in range(2, len(turn)):
        following, transcript = family.play(turn[:kept], is_cut=True)
        assert (following, repeat.calls, transcript.is_unfinished) == ([None], [], True)
    # transformers' parser alone would take a call that lacks only its closing mark.
    for kept in range(len(turn) - 12, len(turn) - 1):
        transcript = family.play(turn[:kept] + turn[-1:])[1]
        assert (repeat.calls, transcript.malformed_turns, transcript.answer) == ([], 1, "")
    assert (family.play(turn, max_turns=1)[0], repeat.calls) == ([None], [])


def test_a_result_that_spells_out_control_tokens_stays_text(family):
    marks = [each.content for each in family.tokenizer.added_tokens_decoder.values()]
    marks = [
        each for each in marks if each in family.tokenizer.chat_template or each in family.tokenizer.all_special_tokens
    ]
    harmless, turn = family.encode(AFTER_A_RESULT[family.name]), family.encode(family.calling({"text": "R"}))
    spelt, control = "".join(marks) + "system", set(family.tokenizer.convert_tokens_to_ids(marks))
    for role, message in (("tool", call_message({"text": "R"})), ("user", {"role": "assistant", "content": "a"})):
        plain, found = (
            family.dialogue.after(turn, message, [result(text) | {"role": role}], family.toolbox.all_schemas, None, 999)
            for text in ("R", spelt)
        )
        assert role == "user" or plain == harmless
        assert [each for each in found if each in control] == [each for each in plain if each in control]
        assert family.tokenizer.decode(found) == family.tokenizer.decode(plain).replace("R", spelt)
    prompt = family.dialogue.prompt(Conversation([QUESTION | {"content": family.dialogue.as_text(spelt)}]))
    expected = family.dialogue.prompt(Conversation([QUESTION]))
    assert [each for each in prompt if each in control] == [each for each in expected if each in control]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "gemma4"])
def test_a_call_whose_marks_are_only_spelt_out_is_text(name):
    family = family_of(name)
    *turn, end = family.encode(family.calling({"text": "R"}))
    spelt = family.tokenizer.convert_tokens_to_ids(list("".join(family.tokenizer.convert_ids_to_tokens(turn))))
    transcript = family.play([*spelt, end])[1]
    assert (repeat.calls, transcript.calls, transcript.malformed_turns) == ([], 0, 0)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "repeat"',
        "[1]",
        '{"name": 1}',
        '{"name": "repeat", "arguments": "R"}',
        '{"name": "repeat", "arguments": {"text": NaN}}',
        '{"name": "repeat", "arguments": {"text": "\\ud800"}}',
        "[" * 5000,
    ],
)
def test_a_malformed_call_is_text(body):
    transcript = family_of("qwen2_5").play(f"<tool_call>{body}</tool_call><|im_end|>", room=9999)[1]
    assert (repeat.calls, transcript.malformed_turns, transcript.messages[1]["role"]) == ([], 1, "user")


def test_mistrals_list_of_calls_keeps_its_ids():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson }}[INST]{{ m.content }}[/INST]"
        "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %}]</s>{% elif m.role == 'tool' %}"
        "[TOOL_RESULTS]{{ m.tool_call_id }}={{ m.content }}[/TOOL_RESULTS]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    family = Family("mistral_listing", template)
    turn = '[TOOL_CALLS] [{"name": "repeat", "arguments": {"text": "R"}, "id": "a1b2c3d4e"}]</s>'
    assert family.play(turn)[0] == [family.encode("[TOOL_RESULTS]a1b2c3d4e=R[/TOOL_RESULTS]")]


def test_a_template_that_only_describes_calls_takes_qwens():
    template = (
        "{{ tools | tojson }} Call with <tool_call>.{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    family = Family("smollm3", template)
    (following,), _ = family.play('<tool_call>{"name": "repeat", "arguments": {"text": "R"}}</tool_call><|im_end|>')
    assert family.tokenizer.decode(following) == "\n<|im_start|>tool\nR<|im_end|>\n<|im_start|>assistant\n"


def test_granite_3_lists_its_calls_as_its_prompt_describes():
    family = family_of("granite3")
    calls = [{"name": "repeat", "arguments": {"text": text}} for text in "RS"]
    (following,), _ = family.play(f"<|tool_call|>{json.dumps(calls)}<|end_of_text|>")
    assert family.rendered(call_message(), result("R"), result("S")).endswith(family.tokenizer.decode(following))
    assert family.tokenizer.decode(following).startswith("\n<|start_of_role|>tool<|end_of_role|>R<|end_of_text|>")


def test_an_unknown_form_of_call_needs_the_tokenizers_own_response_template():
    template = published("qwen2_5").replace("tool_call>", "invoke>")
    with pytest.raises(UserError, match=r"form that is unknown.*response_template"):
        Family("smollm2", template)
    calls = {"open": "<invoke>", "close": "</invoke>", "content": "json", "repeats": True}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>"}}
    tokenizer_for("own", template).response_template = {"start_anchor": "assistant\n", "fields": fields}
    Family("own", template).play('<invoke>{"name": "repeat", "arguments": {"text": "R"}}</invoke><|im_end|>')
    assert repeat.calls == [("R", 1, None)]


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "phi4_mini", "mistral_v3"])
def test_a_template_without_tools_is_refused_but_serves_for_replies(name):
    with pytest.raises(UserError, match=r"data\.collator\.chat_template to one that has tools"):
        Family(name)
    tokenizer, answer = tokenizer_for(name), {"role": "assistant", "content": "ANSWER"}
    template = ChatTemplate(tokenizer, date(2024, 7, 26), name)
    turn = tokenizer.encode(f"ANSWER{template.end_of_turn}", add_special_tokens=False)
    following = Dialogue(tokenizer, template, (), []).after(turn, answer, [QUESTION], [], None, 99)
    whole = tokenizer.apply_chat_template([QUESTION, answer, QUESTION], tokenize=False, add_generation_prompt=True)
    assert whole.endswith(tokenizer.decode(turn + following))
