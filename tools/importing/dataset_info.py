"""LLaMA-Factory's data sets, which a config only names. `dataset_info.json` says where each is, and its columns."""

from pathlib import Path

from horizonlm_base.errors import UserError, suggest
from tools.importing import sources
from tools.importing.ledger import CARRIED, SAME, Ledger
from tools.importing.reading import read_settings

_FILE = "dataset_info.json"
_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "kto_tag": "label"} | {
    name: name for name in ("history", "messages", "system", "tools", "chosen", "rejected")
}
_READ_HERE_UNASKED = ("history", "system", "tools", "context")
_USUAL_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model"),
    "system_tag": ("system",),
    "observation_tag": ("observation", "tool", "function"),
    "function_tag": ("function_call",),
}


def carry_data(ledger: Ledger, stage: str) -> None:
    if not (names := _names(ledger, "dataset")):
        raise UserError("dataset is empty, so there is nothing to train on. Correct the file.")
    sections, held_out = sources.sections_for(names), _names(ledger, "eval_dataset")
    wanted = dict(zip(sections, names, strict=True)) | ({"data.eval_dataset": held_out[0]} if held_out else {})
    file = _find(ledger)
    if file:
        _take_entries(ledger, file, list(wanted.values()))
    for section, name in wanted.items():
        key = "eval_dataset" if section == "data.eval_dataset" else "dataset dataset_dir"
        ledger.mark(key, CARRIED, section if section.count(".") == 1 else "data.mixture")
        if file:
            with ledger.within(f"dataset_info.{name}"):
                _place(ledger, section, file.parent)
                _columns(ledger, section, stage)
        elif ledger.get("dataset_dir") == "ONLINE":
            sources.set_path(ledger, section, name, "")
        else:
            ledger.leave_open(f"{section}.path", f"the data set {name}; --dataset-info gives its place and columns")
        _extent(ledger, section)
    if len(held_out) > 1:
        ledger.lack("eval_dataset", "there is one source of held-out rows")
    sources.carry_held_out(ledger, "val_size")
    _mix(ledger, sections)


def _names(ledger: Ledger, key: str) -> list[str]:
    value = ledger.get(key, "")
    return [
        name for each in (value if isinstance(value, list) else str(value).split(",")) if (name := str(each).strip())
    ]


def _find(ledger: Ledger) -> Path | None:
    beside = ledger.folder.absolute() / _FILE
    file = ledger.dataset_info or ledger.find_file(f"{ledger.get('dataset_dir', 'data')}/{_FILE}")
    file = file or (beside if beside.is_file() else None)
    ledger.notes += [f"The data sets are those of {file}."] * bool(file)
    return file


def _take_entries(ledger: Ledger, file: Path, names: list[str]) -> None:
    info = read_settings(file).values
    for name in names:
        if not (entry := {f"dataset_info.{key}": value for key, value in info.items() if key.startswith(f"{name}.")}):
            nearest = suggest(name, {key.partition(".")[0] for key in info})
            raise UserError(f"{file} has no data set {name}.{nearest} Add it, or give another with --dataset-info.")
        ledger.source |= entry


def _place(ledger: Ledger, section: str, folder: Path) -> None:
    if ledger.get("hf_hub_url"):
        sources.set_path(ledger, section, ledger.get("hf_hub_url"), "hf_hub_url")
        ledger.carry("subset", f"{section}.name")
        ledger.mark("ms_hub_url om_hub_url script_url file_name", SAME, "the copy on the Hub is read")
    elif ledger.get("file_name") and not ledger.get("script_url"):
        sources.set_path(ledger, section, str((folder / str(ledger.get("file_name"))).absolute()), "file_name")
    else:
        sources.set_path(ledger, section, ledger.get("cloud_file_name"), "cloud_file_name ms_hub_url om_hub_url")
    ledger.carry("split", f"{section}.split")
    ledger.must_be("script_url", "it names code, which is never run here")
    ledger.must_be("num_samples", "rows are not drawn by chance; slice the split, as in train[:1000]")
    ledger.must_be("folder", "name the files in data_files")


def _columns(ledger: Ledger, section: str, stage: str) -> None:
    ledger.choice("formatting", ("alpaca", "sharegpt", "openai"), "alpaca")
    ledger.mark("formatting ranking", SAME, sources.RECOGNISED)
    if stage == "pt":
        return ledger.carry("columns.prompt", f"{section}.columns.text", "instruction")
    for theirs, ours in _COLUMNS.items():
        ledger.carry(f"columns.{theirs}", f"{section}.columns.{ours}")
    named = [ledger.get(f"columns.{theirs}") for theirs in _COLUMNS]
    unread = [*_READ_HERE_UNASKED, *["input"] * ledger.has("columns.*")]
    comment = "the original reads only the columns that it is given"
    ledger.set(f"{section}.ignore_columns", [column for column in unread if column not in named], comment=comment)
    ledger.must_be("columns.images columns.videos columns.audios", "only text is trained on")
    for tag, usual in _USUAL_TAGS.items():
        sources.recognise(ledger, f"tags.{tag}", usual)
    ledger.must_be("tags", "messages and roles have their usual names")


def _extent(ledger: Ledger, section: str) -> None:
    split = str(ledger.recipe.get(f"{section}.split", "train"))
    if ledger.switch("streaming"):
        ledger.set(f"{section}.streaming", True, "streaming")
        ledger.carry("buffer_size", "data.shuffle_window", 16384)
    if ledger.get("max_samples") and "[" in split:
        ledger.lack("max_samples", "a split takes one slice")
    elif ledger.get("max_samples"):
        ledger.set(f"{section}.split", f"{split}[:{ledger.count('max_samples')}]", "max_samples")


def _mix(ledger: Ledger, sections: list[str]) -> None:
    if ledger.switch("disable_shuffling"):
        ledger.set("data.shuffle", False, "disable_shuffling")
    if len(sections) == 1 or ledger.get("mix_strategy", "concat") == "concat":
        ledger.mark("mix_strategy interleave_probs buffer_size", SAME, "each row is read once an epoch")
        return sources.join_end_to_end(ledger, sections)
    if len(shares := ledger.words("interleave_probs") or ["1"] * len(sections)) != len(sections):
        raise UserError(f"interleave_probs has {len(shares)} values for {len(sections)} data sets. Correct the file.")
    for section, share in zip(sections, shares, strict=True):
        ledger.set(
            f"{section}.weight", float(share) if share.replace(".", "", 1).isdecimal() else share, "interleave_probs"
        )
    if ledger.get("mix_strategy") != "interleave_over":
        ledger.lack("mix_strategy", "an epoch lasts until every source has been read through")
    ledger.mark("mix_strategy", CARRIED, "data.mixture")
