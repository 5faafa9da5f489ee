"""Limits on recipes and model files, far above what real ones need. docs/families.md has the table."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import yaml

from horizonlm_base.errors import UserError
from horizonlm_base.sandbox import Excess, Sandbox

MIB = 2**20
RECIPE_BYTES, TEMPLATE_BYTES, JSON_BYTES, TABLE_BYTES = MIB, MIB, 64 * MIB, 256 * MIB
"""A table is a vocabulary, or a checkpoint's list of shards, which grows with the devices."""
MOST_EXPERTS = 100_000
_JSON_LEVELS = 64
_RECIPE_VALUES, _RECIPE_CHARACTERS, _LONGEST_VALUE, _RECIPE_LEVELS = 20_000, 4_000_000, 100_000, 32
_BYTES_A_VALUE = 16
_SECONDS = 2
_MODEL_SIZES = {
    "num_hidden_layers": 1024,
    r"\w*(_heads|_experts|_per_tok|_dim)": 4096,
    r"(hidden_size|\w*intermediate_size)\w*|rank": 2**18,
    r"vocab_size\w*": 2**22,
    "max_position_embeddings|sliding_window": 2**27,
}
_TOO_MANY_VALUES = f"has more than the limit of {_RECIPE_VALUES:,} values, counting each use of an alias or a reference"
_TOO_DEEP = "is nested too deeply, or refers to itself: the limit is {} levels"
_PLAIN_REFERENCE = re.compile(r"\$\{(oc\.env:)?[\w.,/-]*\}")
_FEW_REFERENCES, _SHORT_TEXT = 8, 200
_SANDBOX = Sandbox(__name__, "hydra")


class StoredFile(Protocol):
    def size(self) -> int: ...

    def read(self) -> bytes | None: ...


@contextlib.contextmanager
def refusing(subject: object, advice: str = "Check that it is the right one.") -> Iterator[None]:
    """Tells the user that `subject` has passed a limit."""
    try:
        yield
    except Excess as excess:
        raise UserError(f"{subject} {excess}. {advice}") from excess


def check_size(size: int, subject: object, limit: int = JSON_BYTES) -> None:
    with refusing(subject):
        if size > limit:
            raise Excess(f"is larger than the limit of {limit // MIB} MiB")


def read_file(path: Path, limit: int = JSON_BYTES) -> bytes:
    with path.open("rb") as stream:
        size = min(path.stat().st_size or limit, limit)  # a pipe has no size, and `read` reserves all that is asked for
        check_size(len(content := stream.read(size + 1)), path, limit)
    return content


def read_stored(file: StoredFile, limit: int = JSON_BYTES) -> bytes | None:
    """A JSON file on a disk, in a bucket or on the Hub; `None` if there is none."""
    size = 0
    with contextlib.suppress(UserError, KeyError):  # reading tells a missing file from a failure
        size = file.size()
    check_size(size, file, limit)
    return file.read()


def check_json_values(content: bytes, subject: object, limit: int = JSON_BYTES) -> None:
    """Before it is parsed, since `[],` takes 20 times its size in memory. `limit` is that on its bytes."""
    with refusing(subject):
        if sum(map(content.count, b",[{")) > limit // _BYTES_A_VALUE:
            raise Excess(f"has more than the limit of {limit // _BYTES_A_VALUE:,} values")


def parse_json(content: bytes, subject: object, limit: int = JSON_BYTES, **options: Any) -> Any:
    """`json.loads`, with its `ValueError` for what is no JSON."""
    check_json_values(content, subject, limit)
    with refusing(subject):
        with contextlib.suppress(RecursionError):
            level = [value := json.loads(content, **options)]
            for _ in range(_JSON_LEVELS + 1):
                inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
                if not (level := [item for items in inner for item in items]):
                    return value
        raise Excess(_TOO_DEEP.format(_JSON_LEVELS))


def check_model_sizes(keys: Mapping[str, Any]) -> None:
    """Those of a `config.json`, or under `model`. Raises a `ValueError`."""
    for key, value in keys.items():
        for pattern, limit in _MODEL_SIZES.items() if isinstance(value, int | float) else ():
            if value > limit and re.fullmatch(pattern, key):
                raise ValueError(f"{key} is {value:,}, and the limit is {limit:,}")


def first_matching(patterns: Sequence[str], text: str, subject: object) -> str | None:
    """The first pattern that is found in `text`. A pattern can take exponential time."""
    with refusing(subject):
        return _SANDBOX.call(_SECONDS, _first_matching, patterns, text) if patterns else None


def compose_yaml(text: str, subject: object) -> yaml.Node | None:
    """`yaml.compose`. Aliases and merge keys are not yet written out in its nodes, so counting those is quick."""
    with refusing(subject):
        node = _CountingLoader(text).get_single_node()
    check_recipe(node, subject)
    return node


def check_recipe(tree: Any, subject: object) -> None:
    """Plain data, or YAML's nodes."""
    with refusing(subject):
        _measure(tree)


def check_references(source: Any, subject: object) -> Any:
    """Gives `source` back, which is plain data or YAML's text, if OmegaConf can resolve it within the limits."""
    if not isinstance(source, str):
        check_recipe(source, subject)
    count = (text := str(source)).count("${")
    if count > _FEW_REFERENCES or count > len(_PLAIN_REFERENCE.findall(text)):
        with refusing(subject):
            _SANDBOX.call(_SECONDS, _try_references, source)
    return source


def check_override(key: str, text: str) -> None:
    """Before Hydra's grammar reads `text`, which takes it about a millisecond for each value."""
    if len(text) > _SHORT_TEXT:
        with refusing(f"The value of {key}", "Put it into a YAML file, and give that as recipe=."):
            _SANDBOX.call(_SECONDS, _try_override, text)


class _CountingLoader(yaml.SafeLoader):
    _nodes = _levels = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes, self._levels = self._nodes + 1, self._levels + 1
        if self._nodes > 2 * _RECIPE_VALUES:  # a key is a node too
            raise Excess(_TOO_MANY_VALUES)
        if self._levels > _RECIPE_LEVELS + 1:
            raise Excess(_TOO_DEEP.format(_RECIPE_LEVELS))
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node


def _measure(tree: Any) -> None:
    """A value counts wherever it occurs, with its whole dotted key."""
    values = characters = 0

    def visit(value: Any, key_length: int, levels: int) -> None:
        nonlocal values, characters
        text = value.value if isinstance(value, yaml.ScalarNode) else value if isinstance(value, str | bytes) else ""
        values, characters = values + 1, characters + key_length + len(text)
        if values > _RECIPE_VALUES:
            raise Excess(_TOO_MANY_VALUES)
        if levels > _RECIPE_LEVELS:
            raise Excess(_TOO_DEEP.format(_RECIPE_LEVELS))
        if len(text) > _LONGEST_VALUE:
            raise Excess(f"has a text that is longer than the limit of {_LONGEST_VALUE:,} characters")
        if characters > _RECIPE_CHARACTERS:
            raise Excess(f"has more than the limit of {_RECIPE_CHARACTERS:,} characters, once it is written out")
        for name, item in _entries(value):
            visit(item, key_length + len(name), levels + 1 + name.count("."))

    visit(tree, 0, 0)


def _entries(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, yaml.MappingNode):
        for name, item in value.value:
            yield from [(name.value, item)] if isinstance(name, yaml.ScalarNode) else [("", name), ("", item)]
    elif isinstance(value, yaml.SequenceNode):
        yield from (("", item) for item in value.value)
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        for name in value if isinstance(value, Mapping) else range(len(value)):
            yield str(name), _resolved(value, name)


def _resolved(container: Any, name: Any) -> Any:
    """In OmegaConf's containers, this resolves a reference. One that fails is reported when the recipe is loaded."""
    try:
        return container[name]
    except Exception as error:
        for cause in (MemoryError, RecursionError):  # OmegaConf wraps them in errors of its own
            if cause.__name__ in f"{error!r}":
                raise cause from error
        return None


def _try_references(source: Any) -> None:
    from hydra.core.utils import setup_globals
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    setup_globals()  # Hydra's resolvers, such as `now`
    with contextlib.suppress(OmegaConfBaseException, yaml.YAMLError):
        _measure(OmegaConf.create(source))


def _try_override(text: str) -> None:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    with contextlib.suppress(HydraException):
        OverridesParser.create().parse_override(f"key={text}")


def _first_matching(patterns: Sequence[str], text: str) -> str | None:
    return next((pattern for pattern in patterns if re.search(pattern, text)), None)
