"""Limits on the size and cost of recipes and model files, which may come from anyone. docs/models.md lists them."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import yaml

from horizonlm_base.errors import UserError
from horizonlm_base.sandbox import LimitExceeded, Sandbox

MIB = 2**20
RECIPE_BYTES, TEMPLATE_BYTES, JSON_BYTES, TABLE_BYTES = MIB, MIB, 64 * MIB, 256 * MIB
"""`TABLE_BYTES` applies to a vocabulary, and to a checkpoint's list of shards, which grows with the devices."""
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
def limit_errors(subject: object, advice: str = "Check that it is the right one.") -> Iterator[None]:
    """Turn a `LimitExceeded` into a `UserError` that names `subject`."""
    try:
        yield
    except LimitExceeded as error:
        raise UserError(f"{subject} {error}. {advice}") from error


def check_size(size: int, subject: object, limit: int = JSON_BYTES) -> None:
    with limit_errors(subject):
        if size > limit:
            raise LimitExceeded(f"is larger than the limit of {limit // MIB} MiB")


def read_file(path: Path, limit: int = JSON_BYTES) -> bytes:
    """Read a local file, unless it is larger than `limit`."""
    with path.open("rb") as stream:
        size = min(path.stat().st_size or limit, limit)  # a pipe has no size, and `read` reserves all that is asked for
        check_size(len(content := stream.read(size + 1)), path, limit)
    return content


def read_stored(file: StoredFile, limit: int = JSON_BYTES) -> bytes | None:
    """Read a file on a disk, in a bucket or on the Hub, within `limit`. Return `None` if there is no such file."""
    size = 0
    with contextlib.suppress(UserError, KeyError):  # `read` tells a missing file from a failure
        size = file.size()
    check_size(size, file, limit)
    return file.read()


def check_json_values(content: bytes, subject: object, limit: int = JSON_BYTES) -> None:
    """Limit the number of values before parsing, since `[],` takes 20 times its size in memory. `limit` is in bytes."""
    with limit_errors(subject):
        if sum(map(content.count, b",[{")) > limit // _BYTES_A_VALUE:
            raise LimitExceeded(f"has more than the limit of {limit // _BYTES_A_VALUE:,} values")


def parse_json(content: bytes, subject: object, limit: int = JSON_BYTES, **options: Any) -> Any:
    """Call `json.loads` within the limits on values and nesting. Invalid JSON still raises its `ValueError`."""
    check_json_values(content, subject, limit)
    with limit_errors(subject):
        with contextlib.suppress(RecursionError):
            level = [value := json.loads(content, **options)]
            for _ in range(_JSON_LEVELS + 1):
                inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
                if not (level := [item for items in inner for item in items]):
                    return value
        raise LimitExceeded(_TOO_DEEP.format(_JSON_LEVELS))


def check_model_sizes(keys: Mapping[str, Any]) -> None:
    """Raise a `ValueError` for an absurd size in a `config.json` or in a recipe's `model` section."""
    for key, value in keys.items():
        for pattern, limit in _MODEL_SIZES.items() if isinstance(value, int | float) else ():
            if value > limit and re.fullmatch(pattern, key):
                raise ValueError(f"{key} is {value:,}, and the limit is {limit:,}")


def first_matching(patterns: Sequence[str], text: str, subject: object) -> str | None:
    """Return the first pattern that is found in `text`. The search is sandboxed, as it can take exponential time."""
    with limit_errors(subject):
        return _SANDBOX.call(_SECONDS, _first_matching, patterns, text) if patterns else None


def compose_yaml(text: str, subject: object) -> yaml.Node | None:
    """Call `yaml.compose` within the limits. Its nodes share aliases and do not copy them, so counting is quick."""
    with limit_errors(subject):
        node = _CountingLoader(text).get_single_node()
    check_recipe(node, subject)
    return node


def check_recipe(tree: Any, subject: object) -> None:
    """Check the size and depth of a recipe, given as plain data or as YAML nodes."""
    with limit_errors(subject):
        _measure(tree)


def check_references(source: Any, subject: object) -> Any:
    """Check that OmegaConf can resolve `${…}` in plain data within the limits, and return the input."""
    check_recipe(source, subject)
    count = (text := str(source)).count("${")
    if count > _FEW_REFERENCES or count > len(_PLAIN_REFERENCE.findall(text)):
        with limit_errors(subject):
            _SANDBOX.call(_SECONDS, _try_references, source)
    return source


def check_override(key: str, text: str) -> None:
    """Check that Hydra can parse an override in time. Its grammar takes about a millisecond for each value."""
    if len(text) > _SHORT_TEXT:
        with limit_errors(f"The value of {key}", "Put it into a YAML file, and give that as recipe=."):
            _SANDBOX.call(_SECONDS, _try_override, text)


class _CountingLoader(yaml.SafeLoader):
    """A YAML loader that gives up as soon as a document has too many nodes or levels."""

    _nodes = _levels = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes, self._levels = self._nodes + 1, self._levels + 1
        if self._nodes > 2 * _RECIPE_VALUES:  # a key is a node too
            raise LimitExceeded(_TOO_MANY_VALUES)
        if self._levels > _RECIPE_LEVELS + 1:
            raise LimitExceeded(_TOO_DEEP.format(_RECIPE_LEVELS))
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node


def _measure(tree: Any) -> None:
    """Walk a tree and enforce the recipe limits. A value counts each time it occurs, with its whole dotted key."""
    values = characters = 0

    def visit(value: Any, key_length: int, levels: int) -> None:
        nonlocal values, characters
        text = value.value if isinstance(value, yaml.ScalarNode) else value if isinstance(value, str | bytes) else ""
        values, characters = values + 1, characters + key_length + len(text)
        if values > _RECIPE_VALUES:
            raise LimitExceeded(_TOO_MANY_VALUES)
        if levels > _RECIPE_LEVELS:
            raise LimitExceeded(_TOO_DEEP.format(_RECIPE_LEVELS))
        if len(text) > _LONGEST_VALUE:
            raise LimitExceeded(f"has a text that is longer than the limit of {_LONGEST_VALUE:,} characters")
        if characters > _RECIPE_CHARACTERS:
            raise LimitExceeded(f"has more than the limit of {_RECIPE_CHARACTERS:,} characters, once it is written out")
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
    """Look an item up, which makes OmegaConf resolve it. A broken reference is reported when the recipe loads."""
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

    setup_globals()  # registers Hydra's resolvers, such as `now`
    with contextlib.suppress(OmegaConfBaseException):
        _measure(OmegaConf.create(source))


def _try_override(text: str) -> None:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    with contextlib.suppress(HydraException):
        OverridesParser.create().parse_override(f"key={text}")


def _first_matching(patterns: Sequence[str], text: str) -> str | None:
    return next((pattern for pattern in patterns if re.search(pattern, text)), None)
