import json
from collections import Counter

import pytest
from transformers import AutoTokenizer

from horizonlm_base.errors import UserError
import tools.generate
import tools.preview
from collators.chat.jinja import set_defaults
from collators.horizon import HorizonCollator
from collators.labelled import LabelledCollator
from collators.preference import PreferenceCollator
from collators.prompts import PromptCollator
from collators.reward import RewardCollator
from collators.sft import PretrainCollator, SFTCollator
from collators.sources.base import Record
from collators.unused import COLUMN, unused_notice
from horizonlm_store.stored_model import open_model
from tests.support import tiny
from tests.support.runs import SftRun, call
from tests.support.templates import published
from tools.benchmarks.byte_tokenizer import byte_tokenizer
from trainers.inference.sampler import Sampler

TEMPLATE = (
    "{% if messages %}{% set own = 1 %}{% endif %}{{ own }}[{{ mood | default('calm') }}]"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ROW = {"prompt": "q", "completion": "a"}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
ROWS = {
    **dict.fromkeys((SFTCollator, PretrainCollator, HorizonCollator, PromptCollator), ROW),
    **dict.fromkeys((PreferenceCollator, RewardCollator), PAIR),
    LabelledCollator: ROW | {"label": True},
}


def tokenizer_with(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def text_of(row, kind=SFTCollator, template=TEMPLATE, **arguments):
    tokenizer, notices = tokenizer_with(template), Counter()
    collator = kind(kind.Keys(template_arguments=arguments), tokenizer, *[0.0] * (kind is HorizonCollator))
    (example,) = collator([Record("line 1", row.copy)], notices)
    assert unused_notice(COLUMN, "chat_template_kwargs") not in notices
    return tokenizer.decode(example.tokens)


@pytest.mark.parametrize("kind", ROWS)
def test_every_collator_takes_the_runs_arguments_and_a_rows_own_over_them(kind):
    assert "[calm]" in text_of(ROWS[kind], kind)
    for own, mood in [({"mood": None}, "glad"), ({"mood": "sad"}, "sad"), ('{"mood": "shy"}', "shy")]:
        assert f"[{mood}]" in text_of(ROWS[kind] | {"chat_template_kwargs": own}, kind, mood="glad")


@pytest.mark.parametrize(
    ("name", "template", "cause"),
    [
        ("moood", TEMPLATE, "`moood`, which the chat template never reads. Did you mean mood"),
        ("own", TEMPLATE, "`own`, which the chat template never reads"),
        ("enable_thinking", "qwen3_instruct_2507", "`enable_thinking`, .* It takes no arguments"),
        *((name, TEMPLATE, f"`{name}`, which is set") for name in ("messages", "tools", "eos_token", "tokenize")),
        ("mood", None, "no chat template"),
    ],
)
def test_an_argument_without_its_effect_is_refused(name, template, cause):
    template = template if template in (TEMPLATE, None) else published(template)
    with pytest.raises(UserError, match=f"data.collator.template_arguments .*{cause}"):
        text_of(ROW, template=template, **{name: 1})
    with pytest.raises(UserError, match=f"line 1.*chat_template_kwargs.*{cause}"):
        text_of(ROW | {"chat_template_kwargs": {name: 1}}, template=template)


@pytest.mark.parametrize("value", [False, None, 1e-5, 'it\'s "é"\n\\ %} {{ x }} 🙂', {"a": [1, {"b": True}]}])
def test_defaults_render_as_the_argument_does_and_replace_earlier_ones(value):
    tokenizer, chat = tokenizer_with(), [{"role": "user", "content": "q"}]
    expected = tokenizer.apply_chat_template(chat, mood=value, tokenize=False)
    set_defaults(tokenizer, {"mood": value})
    once = tokenizer.chat_template
    for mood in ("other", value):
        set_defaults(tokenizer, {"mood": mood})
    assert tokenizer.chat_template == once
    assert tokenizer.apply_chat_template(chat, tokenize=False) == expected
    assert "[given]" in tokenizer.apply_chat_template(chat, mood="given", tokenize=False)


def test_a_run_is_previewed_resumed_sampled_and_exported_with_its_arguments(tiny_model, tmp_path):
    (template := tmp_path / "mood.jinja").write_text(TEMPLATE)
    chat = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    run = SftRun(tmp_path / "run", tiny_model, tiny.write_rows(tmp_path / "a.jsonl", [{"messages": chat}] * 16))
    keys = [
        f"data.collator.{key}"
        for key in (f"chat_template={template}", "template_arguments.mood=glad", "example_per_turn=true")
    ]
    shown = call(
        tools.preview.main, ["name=sft", f"initialization={tiny_model}", f"data.dataset.path={run.data}", *keys]
    )
    assert "[glad]" in shown.succeeded().out
    assert "16 rows, which give 32 examples" in shown.out

    run.train(*keys, "trainer.max_steps=1").succeeded()
    run.train(*keys, "trainer.max_steps=2", "data.collator.template_arguments.mood=sad").failed_with("mood")
    run.train(*keys, "trainer.max_steps=2", "trainer.export_final=true").succeeded()
    assert "[glad]" in AutoTokenizer.from_pretrained(run.folder / "export").apply_chat_template(chat, tokenize=False)
    assert json.dumps({"mood": "glad"}) in (run.folder / "export" / "README.md").read_text()
    for arguments, mood in [(None, "glad"), ({"mood": "sad"}, "sad")]:
        sampler = Sampler(open_model(str(run.folder)), template_arguments=arguments)
        assert f"[{mood}]" in sampler.tokenizer.decode(sampler.encode("q"))
        assert f"[{mood}]" in sampler.tokenizer.decode(sampler.read(str(run.data))[0].tokens)
    call(tools.generate.main, [run.folder, "q", "--template-argument", "moood=1"]).failed_with("`moood`")
