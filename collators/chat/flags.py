"""The marks by which data sets keep a turn or a whole row from being learnt."""

import re
from typing import Any

from collators.fields import Fields
from collators.sources.base import BadRow

_MEANS_LEARNT = {
    **dict.fromkeys(("loss", "train", "training", "trainable", "learn", "has_loss", "calculate_loss"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), True),
    **dict.fromkeys(("masked", "mask"), False),
}
_SWITCHES = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)
_GOOD = "correct|right|valid|good|accepted|approved|verified|pass(ed)?|success(ful)?|desirable|helpful|preferred|chosen"
_BAD = "incorrect|wrong|invalid|bad|rejected|fail(ed)?|undesirable|unhelpful"
_SAYS_GOOD = re.compile(rf"label|kto_tag|weight|verdict|correctness|((is|was|answer|answer_is|tests?)[_ ]?)?({_GOOD})")
_SAYS_BAD = re.compile(rf"((is|was|answer|answer_is|tests?)[_ ]?)?({_BAD})")


def flags_as_weight(message: dict[str, Any], role: str, place: str) -> None:
    """Replace a message's flags by the `weight` that means the same."""
    if "train_detail" in message or "train_details" in message:
        raise BadRow(f"{place} marks a part of its text for training, and only whole turns can be. Use `weight`.")
    for name in message.keys() & _MEANS_LEARNT.keys():
        if (switch := as_switch(value := message.pop(name))) is None:
            raise BadRow(f"{place} has the `{name}` {value!r}. It must be true or false.")
        if switch != _MEANS_LEARNT[name]:
            message["weight"] = 0
        elif role != "assistant":
            raise BadRow(
                f"the `{name}` of {place} asks to train on a message of the {role}, and flags choose only among the "
                "assistant's. Remove the field; data.collator.loss_on=all trains on every message."
            )


def refuse_flagged_parts(parts: list[dict[str, Any]], place: str) -> None:
    for part in parts:
        for name, means_learnt in (_MEANS_LEARNT | {"weight": True}).items():
            if name in part and as_switch(part[name]) != means_learnt:
                raise BadRow(f"a part of {place} has `{name}`, and only whole turns can be left out. Use `weight`.")


def verdict_columns(row: Fields) -> list[str]:
    """Those whose names say that they may judge the row's answer."""
    return [name for name in row if _SAYS_GOOD.fullmatch(name) or _SAYS_BAD.fullmatch(name)]


def refuse_bad_answer(row: Fields, answer: str) -> None:
    """Rows for KTO hold answers that are to be avoided. A number other than 0 is a class, and no verdict."""
    for name in verdict_columns(row):
        means_good, value = bool(_SAYS_GOOD.fullmatch(name)), row.peek(name)
        if not isinstance(value, str | int | float):
            continue
        word = str(value).strip().lower()
        if word == answer.strip().lower() and word not in ("0", "false"):
            continue  # it is the class that the answer names
        is_worded = means_good and re.fullmatch(f"({_GOOD})|{_BAD}", word)
        if (verdict := bool(is_worded[1]) if is_worded else as_switch(value)) is not None:
            row.taken.add(name)
        if verdict is (not means_good):
            raise BadRow(
                f"`{name}` is {value!r}, which marks the answer as bad, and this objective would learn it. "
                "data.collator.skip_bad_rows=true trains on the other rows. If the column "
                f"means something else, set data.dataset.ignore_columns=[{name}]."
            )


def as_switch(value: Any) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
