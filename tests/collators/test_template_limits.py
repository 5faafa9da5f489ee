"""Chat templates that would take hours or gigabytes, and the largest conversations under real ones."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import psutil
import pytest

from horizonlm_base.errors import UserError
import tools.evaluate
import tools.generate
import tools.preview
from collators.chat import jinja
from collators.chat.jinja import check_arguments
from collators.chat.messages import Conversation
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import check_tokenizer_files
from collators.sources.base import BadRow
from tests.support import tiny
from tests.support.runs import call, export
from tests.support.templates import published, tokenizer_for

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
LOOPS = "{% for a in range(90000) %}{% for b in range(90000) %}{% endfor %}{% endfor %}"
HUGE = "{{ 'ab' * 4000000000 }}"
TIME, MEMORY = "limit of .* s of processor time", "limit of 1 GiB"
DAY = date(2001, 2, 3)


def on_demand(program):
    """It behaves until a row asks, so no trial at the start can catch it."""
    return f"{{% if 'now' in messages[0].content %}}{program}{{% endif %}}{CHATML}"


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def render(template, origin, messages, arguments):
    return jinja.run(origin, len(messages), jinja.Renderer(template, arguments), messages, False)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(jinja, "_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        (HUGE, MEMORY),
        ("{{ messages[0].content | center(8000000000) }}", MEMORY),
        ("{{ 'a\nb' | indent(8000000000) }}", MEMORY),
        ("{{ '%8000000000d' | format(1) }}", MEMORY),
        ("{{ range(99999) | join('a' * 99999) }}", MEMORY),
        ("{{ messages | tojson(indent=8000000000) }}", MEMORY),
        ("{{ messages[0].content * 1000000 }}", "limit of 1,000,000 characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "limit is 1,000 calls"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "limit is 1,000 calls"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_past_a_limit_is_refused(program, limit):
    with pytest.raises(UserError, match=f"The chat template of it .*{limit}"):
        render(program, "it", chat("now"), {})


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize(
    "program",
    [
        LOOPS,
        "{{ 7 ** (7 ** 77) }}",
        "{% set n = namespace(a='a') %}{% for _ in range(99) %}{% set n.a = n.a ~ n.a %}{% endfor %}",
    ],
    ids=["loops", "powers", "doubling"],
)
def test_another_thread_is_held_to_the_limits(program):
    def attempt():
        with pytest.raises(UserError, match=f"{TIME}|{MEMORY}"):
            render(program, "it", chat("now"), {})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(attempt).result()


@pytest.mark.usefixtures("_impatient")
def test_looking_for_a_templates_arguments_computes_nothing_in_this_process():
    with pytest.raises(UserError, match=TIME):
        check_arguments(tokenizer_for("mine", "{{ 7 ** (7 ** 77) }}{{ mood }}"), {"mood": 1}, "here")


def test_a_template_that_fails_makes_a_bad_row():
    template = ChatTemplate(tokenizer_for("mine", on_demand("{{ 1 // 0 }}")), DAY, "it")
    with pytest.raises(BadRow, match="by zero"):
        template.text(Conversation(chat("now")))


def test_threads_get_their_own_texts_also_after_the_process_was_killed():
    def rendered(number):
        return render("{{ messages[0].content }}", "it", chat(str(number)), {})

    rendered(0)
    psutil.Process(jinja._SANDBOX._running[0].pid).kill()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rendered, range(200))) == list(map(str, range(200)))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_row_that_sets_a_template_off_stops_the_run(workers, sft, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(on_demand(HUGE))
    tiny.write_rows(sft.data, [{"messages": chat("now" if n == 7 else "later", "a")} for n in range(12)])
    keys = f"data.collator.chat_template={file}", "data.collator.skip_bad_rows=true", "data.shuffle=false"
    sft.train(*keys, f"data.workers={workers}").failed_with("The chat template", MEMORY)


def test_every_command_refuses_a_models_template(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": chat("now", "a")}])
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"messages": chat("then", "b")}])
    (model / "chat_template.jinja").write_text(HUGE)
    call(tools.preview.main, ["name=sft", f"initialization={model}", f"data.dataset.path={rows}"]).failed_with(MEMORY)
    call(tools.generate.main, [model, "now"]).failed_with(MEMORY)
    call(
        tools.evaluate.main, [model, "name=sft", f"data.dataset.path={rows}", f"data.eval_dataset.path={held_out}"]
    ).failed_with(MEMORY)
    export(model, tmp_path / "out").failed_with(MEMORY)
    (other := tmp_path / "other.jinja").write_text(CHATML)
    check_tokenizer_files(model, "it", str(other))  # the template that is replaced is never run
    (model / "chat_template.jinja").write_text(CHATML + " " * 2**20)
    export(model, tmp_path / "out").failed_with("limit of 1 MiB")


@pytest.mark.parametrize(
    "name", ["llama3_2", "qwen3", pytest.param("gemma4", marks=pytest.mark.slow), "olmo3_think", "phi4", "mistral"]
)
def test_the_largest_conversation_is_rendered_as_by_transformers(name):
    messages = chat(*(f"{n} " + "é" * (2**23 // 1000) for n in range(1000)))
    tokenizer = tokenizer_for(name)
    expected = tokenizer.apply_chat_template(messages, tokenize=False, date_string="03 Feb 2001")
    is_same = (
        render(published(name), name, messages, tokenizer.special_tokens_map | {"date_string": "03 Feb 2001"})
        == expected
    )
    assert is_same
