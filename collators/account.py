"""The one account of what the inputs hold and the run does not read: each such thing is named once."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from horizonlm_base.errors import log

COLUMN, FIELD, DATA_FILE, OTHER_SPLIT, MODEL_FILE, MISREAD = (
    "column",
    "message field",
    "file",
    "other split's file",
    "model file",
    "misread",
)
_PREFIX = "unread\t"
_MOST_NAMED = 20
_ADVICE = {
    COLUMN: "data.dataset.columns gives a column one of the names that are read, and ignore_columns confirms that "
    "it is not needed.",
    FIELD: "Neither HorizonLM nor the chat template knows such a field. Put what is to be learnt into `content`.",
    DATA_FILE: "A folder's splits are told by the names of its files. To choose files, give a glob or data_files.",
    MODEL_FILE: "If it holds the model that you mean, merge or convert it into safetensors in a folder of its own.",
}
_BOOKKEEPING_NAME = (
    r"(.*[_ ])?(u?u?id|idx|index|hash|sources?|url|date|time(stamp)?|at|scores?|rating|count|length|len|model|"
    r"lang(uage)?|type|category|split|tags?|version)|(num|n|is|unnamed:)[_ ].*|__.*__|"
    r"meta(data)?|licen[cs]e|dataset|subset|origin|author|domain|topic|task|kind|latent|difficulty|level"
)
_BOOKKEEPING = {
    COLUMN: _BOOKKEEPING_NAME,
    FIELD: _BOOKKEEPING_NAME + "|name|annotations",
    DATA_FILE: r"(?i).*\.(md|py|ipynb|png|jpg|lock)|(.*/)?(licen[cs]e.*|dataset_infos?\.json)",
    OTHER_SPLIT: ".*",
    MODEL_FILE: r"(pytorch_model|tf_model|flax_model|consolidated).*|.*\.(gguf|onnx)",  # usually the same weights
}


def unread(kind: str, name: str) -> str:
    """As an entry of a row's notices, in which it travels from a worker or another host."""
    return f"{_PREFIX}{kind}\t{name}"


class Account:
    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._new: list[tuple[str, str, str]] = []

    def add(self, place: str, kind: str, names: Iterable[str]) -> None:
        for name in names:
            if (kind, name) not in self._known:
                self._known.add((kind, name))
                self._new.append((place, kind, name))

    def take(self, notices: Counter[str], place: str, row: str | None = None) -> None:
        """Move the entries out of `notices`. `row` is the origin of the one row that they are of."""
        for notice in sorted(each for each in notices if each.startswith(_PREFIX)):
            del notices[notice]
            kind, name = notice.removeprefix(_PREFIX).split("\t", 1)
            if kind != MISREAD:
                self.add(place, kind, [name])
            elif row or not any(known == MISREAD for known, _ in self._known):  # once a source, or once in all
                self.add(row or place, kind, [place])

    def report(self) -> str:
        """Warn of all that is new and may matter. Gives one line that names the rest, or nothing."""
        quiet, new, self._new = list[str](), sorted(self._new), []
        for (place, kind), entries in itertools.groupby(new, lambda entry: entry[:2]):
            if kind == MISREAD:
                log.warning(
                    f"This run has misread rows since it began, first seen in {place}, and goes on reading them so. "
                    "tools.preview shows the mended reading, and trainer.checkpoint.accept_changes=true takes it."
                )
                continue
            names = [name for *_, name in entries]
            ordinary = [name for name in names if re.fullmatch(_BOOKKEEPING[kind], name)]
            quiet += [_listed(kind, ordinary)] if ordinary else []
            if notable := [name for name in names if name not in ordinary]:
                log.warning(f"Not read in {place}: {_listed(kind, notable)}. {_ADVICE[kind]}")
        return "; ".join(quiet)


def _listed(kind: str, names: list[str]) -> str:
    shown = ", ".join(f"`{name if name.isprintable() else ascii(name)[1:-1]:.200}`" for name in names[:_MOST_NAMED])
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"the {kind}{'s' * (len(names) > 1)} {shown}{more}"
