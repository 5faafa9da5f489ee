"""Axolotl's data sets. Each has a `type`, which names the code that turns its rows into text."""

import re
from pathlib import PurePath

from horizonlm_base.errors import UserError
from tools.importing import objectives, sources
from tools.importing.common import note_own_template, single
from tools.importing.ledger import CARRIED, SAME, Ledger
from tools.importing.reading import settings_under

_IN_THE_CHAT_TEMPLATE = re.compile(
    r"chat_template(\.default|\.argilla|\.argilla_chat)?|(bradley_terry|orpo)\.chat_template"
)
_IN_ITS_OWN_TEMPLATE = re.compile(
    r"alpaca|sharegpt|(chatml|llama3)\.(intel|icr|ultra|prompt_pairs|argilla|argilla_chat)"
)
_COLUMNS = {
    "field": "text",
    "text_column": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    **{f"field_{name}": name for name in ("system", "chosen", "rejected")},
    **{f"type.field_{name}": name for name in ("prompt", "chosen", "rejected", "completion", "label")},
}
_COLUMNS_OF_TYPES = {
    ("dpo", "argilla"): {"chosen": "chosen_response", "rejected": "rejected_response"},
    ("kto", "argilla"): {"prompt": "instruction"},
    ("kto", "intel"): {"prompt": "question"},
}
_ROLES = {"system": {"system"}, "user": {"user", "human"}, "assistant": {"assistant", "gpt", "model"}, "tool": {"tool"}}


def pretrains(ledger: Ledger) -> bool:
    return ledger.has("pretraining_dataset.*") or bool(ledger.get("pretraining_dataset"))


def carry_data(ledger: Ledger) -> None:
    key = "pretraining_dataset" if pretrains(ledger) else "datasets"
    if not (entries := _entries(ledger, key)):
        raise UserError("datasets is empty, so there is nothing to train on. Correct the file.")
    sections = sources.sections_for([PurePath(str(ledger.get(f"{entry}.path"))).stem for entry in entries])
    for entry, section in zip(entries, sections, strict=True):
        _source(ledger, entry, section)
        if key == "pretraining_dataset" or ledger.switch("streaming"):
            ledger.set(f"{section}.streaming", True, "streaming")
    for entry in (held_out := _entries(ledger, "test_datasets"))[:1]:
        _source(ledger, entry, "data.eval_dataset")
    ledger.must_be(" ".join(held_out[1:]), "there is one source of held-out rows")
    sources.carry_held_out(ledger, "val_set_size")
    sources.join_end_to_end(ledger, sections)
    _template(ledger)
    _end_of_turn(ledger)
    if key == "pretraining_dataset":
        objectives.choose(ledger, "pretrain")
        ledger.recipe.pop("data.collator.loss_on", None)
        ledger.carry("pretrain_multipack_buffer_size", "data.shuffle_window")
    elif not (ledger.get("rl") or ledger.get("reward_model")):
        _overlong(ledger, any(ledger.get(f"{entry}.type") == "completion" for entry in entries))
    if (key == "pretraining_dataset" or ledger.switch("streaming")) and ledger.get("shuffle_merged_datasets") is False:
        ledger.set("data.shuffle", False, "shuffle_merged_datasets")  # nothing else shuffles a stream there
    ledger.mark("shuffle_merged_datasets", SAME, "every epoch is shuffled, there as here")


def _entries(ledger: Ledger, key: str) -> list[str]:
    """Gives each data set's keys a place of their own in the ledger, as `datasets.0.path`."""
    if ledger.has(f"{key}.*"):
        return [key]
    if not (listed := ledger.get(key)):
        return []
    listed = [{"path": listed}] if isinstance(listed, str) and key == "pretraining_dataset" else listed
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise UserError(f"{key} should be a list whose entries each have a path and a type. Correct the file.")
    sources.check_count(len(listed))
    del ledger.source[key]
    for number, entry in enumerate(listed):
        ledger.source |= settings_under(f"{key}.{number}", entry)
    return [f"{key}.{number}" for number in range(len(listed))]


def _source(ledger: Ledger, entry: str, section: str) -> None:
    method = str(ledger.get("rl", "sft"))
    with ledger.within(entry):
        if ledger.get("path") in ("json", "csv", "parquet") and isinstance(
            file := single(ledger.get("data_files")), str
        ):
            sources.set_path(ledger, section, file, "path data_files")
        else:
            sources.set_path(ledger, section, ledger.get("path"), "path")
            ledger.carry("data_files", f"{section}.data_files")
        for key in ("name", "split", "revision"):
            ledger.carry(key, f"{section}.{key}")
        ledger.mark("ds_type trust_remote_code", SAME, "a file's name gives its format, and no code is downloaded")
        kind = str(ledger.get("type", ""))
        if _IN_ITS_OWN_TEMPLATE.fullmatch(kind):
            note_own_template(ledger, kind, "type conversation")
            for ours, theirs in _COLUMNS_OF_TYPES.get((method, kind.rpartition(".")[2]), {}).items():
                ledger.set(f"{section}.columns.{ours}", theirs)
        elif kind in ("completion", "pretrain") or _IN_THE_CHAT_TEMPLATE.fullmatch(kind):
            ledger.mark("type", SAME, sources.RECOGNISED)
        elif kind:
            ledger.lack("type", "it names code that formats the rows, which is never run here")
        elif ledger.has("type.*"):
            _own_format(ledger, section, is_sft=method == "sft")
        for key, ours in _COLUMNS.items():
            ledger.carry(key, f"{section}.columns.{ours}")
        _messages(ledger)
        _template(ledger)


def _own_format(ledger: Ledger, section: str, is_sft: bool) -> None:
    ledger.set("data.collator.chat_template", "none", comment="the original joins prompt and answer as they are")
    if is_sft:
        ledger.carry("type.field_instruction", f"{section}.columns.prompt", "instruction")
        ledger.carry("type.field_output", f"{section}.columns.completion", "output")
    plain = ("{instruction}", "{prompt}", "{chosen}", "{rejected}", "{completion}")
    keys = "type.*format type.system_prompt type.field_system type.field_input"
    ledger.must_be(keys, "a prompt is one column as it is; put the rest into the rows", *plain)


def _messages(ledger: Ledger) -> None:
    usual = {
        "message_field_role message_property_mappings.role": ("role", "from"),
        "message_field_content message_property_mappings.content": ("content", "value"),
        "message_field_training": ("train",),
        "train_on_eos train_on_eot": ("turn",),
        "roles_to_train": (["assistant"], ["gpt"], ["assistant", "gpt"], ["gpt", "assistant"]),
    }
    for keys, values in usual.items():
        sources.recognise(ledger, keys, values)
        ledger.must_equal(keys, "messages have the usual fields, and the loss is on each of the assistant's turns")
    for role, names in _ROLES.items():
        if set(ledger.words(f"roles.{role}")) <= names:
            ledger.mark(f"roles.{role}", SAME, sources.RECOGNISED)
    ledger.must_be("roles", "the roles have their usual names")


def _template(ledger: Ledger) -> None:
    if str(ledger.get("chat_template_jinja")).endswith(".jinja"):
        ledger.set(
            "data.collator.chat_template", ledger.get("chat_template_jinja"), "chat_template_jinja chat_template"
        )
    ledger.must_be("chat_template_jinja", "save it as a .jinja file, and give that as data.collator.chat_template")
    if (name := str(ledger.get("chat_template", "tokenizer_default"))) not in ("tokenizer_default", "jinja"):
        note_own_template(ledger, name, "chat_template")
    ledger.mark("chat_template", SAME, "the model's own chat template is used")


def _end_of_turn(ledger: Ledger) -> None:
    if isinstance(token := single(ledger.get("eot_tokens")), str):
        ledger.set("data.collator.end_of_turn", token, "eot_tokens")
        if ledger.get("special_tokens.eos_token") == token:
            ledger.mark("special_tokens.eos_token", CARRIED, "data.collator.end_of_turn")
        ledger.must_be("special_tokens.eos_token", "the token that ends an answer also ends a sequence")
    else:
        ledger.carry("special_tokens.eos_token", "data.collator.end_of_turn")
    ledger.must_be(
        "special_tokens.[!p]* tokens eot_tokens added_tokens_overrides",
        "the tokenizer is not changed; save a changed one, and give it as data.collator.tokenizer_url",
        "<s>",
        "<unk>",
    )


def _overlong(ledger: Ledger, has_texts: bool) -> None:
    strategy = str(ledger.get("excess_length_strategy", "drop"))
    if ours := {"drop": "drop", "truncate": "keep_start"}.get(strategy):
        comment = "the original splits a text, too" * has_texts
        ledger.set("data.collator.overlong", "auto" if has_texts else ours, "excess_length_strategy", comment)
    ledger.must_be("excess_length_strategy", "an over-long row is dropped, cut or split")
