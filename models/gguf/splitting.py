"""Matching a tokenizer to one of those that llama.cpp has built in. A GGUF file can name one, but not define one."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers.models import BPE

from horizonlm_base.errors import UserError, log
from models.gguf.families import Keys

Json = dict[str, Any]
SPACE = "▁"

_SUFFIXES, _START, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_START}{_UPPER}*{_LOWER}+", f"{_START}{_UPPER}+{_LOWER}*"
_SYMBOLS, _SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_SUFFIXES, _START + r"\p{L}+", _DIGITS, _SYMBOLS, _SPACES])
_QWEN2 = "|".join([_SUFFIXES, _START + r"\p{L}+", _DIGIT, _SYMBOLS, _SPACES])
_QWEN35 = "|".join([_SUFFIXES, _START + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_TEKKEN = "|".join([*_CASED, _DIGIT, _SYMBOLS_AND_SLASHES, _SPACES])
_GPT4O = "|".join([*(f"{each}{_SUFFIXES}?" for each in _CASED), _DIGITS, _SYMBOLS_AND_SLASHES, _SPACES])
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    ((_GPT4O,), False): "gpt-4o",
}
"""This gives llama.cpp's name for a pre-tokenizer, by its regular expressions and its `ignore_merges`."""
_NEVER_MERGED = f"{SPACE} {SPACE}"
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


@dataclass(frozen=True)
class TokenizerMatch:
    """This finds the GGUF keys with which llama.cpp tokenizes as we do, and refuses a tokenizer that has none.

    `tokenizer_json` is the loaded tokenizer, which may differ from its file. `chat` is a rendered conversation.
    """

    label: str
    tokenizer_json: Json
    chat: str | None
    starts_with_bos: bool

    def keys(self, tokens: list[str], takes_merges: bool) -> Keys:
        model = self.tokenizer_json["model"]
        self._require(model["type"] == "BPE", f"its model is {model['type']}")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            self._require(not model.get(key), f"it has {key}={model.get(key)!r}")
        is_byte_level = any(step["type"] == "ByteLevel" for step in self._steps("pre_tokenizer"))
        keys = self._byte_level_keys() if is_byte_level else self._sentencepiece_keys(tokens, takes_merges)
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | self._stripping_keys()

    def _byte_level_keys(self) -> Keys:
        model, steps = self.tokenizer_json["model"], self._steps("pre_tokenizer")
        normalizers = [step["type"] for step in self._steps("normalizer")]
        self._require(normalizers in ([], ["NFC"]), f"it has the normalizer {' and '.join(normalizers)}")
        self._require(steps[-1]["type"] == "ByteLevel", f"it has the pre-tokenizer {steps[-1]['type']} last")
        patterns, whole_words = tuple(itertools.chain(*map(self._patterns, steps))), bool(model.get("ignore_merges"))
        name = _PRE_TOKENIZERS.get((patterns, whole_words))
        if name is None and self._merges_reach_every_token():
            name = _PRE_TOKENIZERS.get((patterns, not whole_words))
        self._require(
            name, f"it cuts words by {' and '.join(patterns) or 'no pattern'}, with ignore_merges={whole_words}"
        )
        if normalizers:
            self._warn("text that is not in Unicode's form NFC, such as an accent apart from its letter")
        if _UPPER in patterns[0]:
            self._warn("words that change case within letters beyond ASCII, or have combining marks")
        # llama.cpp loads no file without merges.
        return {"model": "gpt2", "pre": name, "merges": self._merges() or [_NEVER_MERGED]}

    def _merges_reach_every_token(self) -> bool:
        """If so, `ignore_merges` changes nothing. That holds for tiktoken's vocabularies, such as gpt-oss's."""
        model, added = self.tokenizer_json["model"], {token["content"] for token in self.tokenizer_json["added_tokens"]}
        merging = BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
        return all(len(merging.tokenize(token)) == 1 for token in model["vocab"].keys() - added)

    def _patterns(self, step: Json) -> list[str]:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            return [_GPT2] * step["use_regex"]
        if step == {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        pattern = step.get("pattern", {}).get("Regex", "")
        # A pattern that matches every character leaves nothing to remove.
        behaviours = [("Isolated", False)] + [("Removed", True)] * pattern.endswith(_SPACES)
        self._require(pattern and (step["behavior"], step["invert"]) in behaviours, f"it has the pre-tokenizer {step}")
        return [pattern]

    def _sentencepiece_keys(self, tokens: list[str], takes_merges: bool) -> Keys:
        model, adds_space = self.tokenizer_json["model"], self._adds_space()
        has_bytes = all({f"<0x{byte:02X}>", *chr(byte) * (byte < 128)} & model["vocab"].keys() for byte in range(256))
        self._require(model["byte_fallback"] and has_bytes, "it has no byte_fallback for unknown characters")
        self._require(not model.get("ignore_merges"), "it has ignore_merges=True")
        if not takes_merges:
            return {"model": "llama", "pre": "default", "scores": self._scores(tokens), "add_space_prefix": adds_space}
        self._require(not adds_space, "it puts a space before a text")
        self._require(self.starts_with_bos, "its prompts do not begin with its bos_token")
        joins_lines = [pair for pair in model["merges"] if "\n" in "".join(pair) and "".join(pair).strip("\n")]
        self._require(not joins_lines, f"it merges line breaks with text, as in {joins_lines[:1]}")
        return {"model": "gemma4", "pre": "gemma4", "merges": self._merges(), "add_space_prefix": False}

    def _adds_space(self) -> bool:
        """Choose `add_space_prefix`, with which llama.cpp puts a space before all text between added tokens."""
        escape = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        at_spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        steps = self._steps("normalizer") + self._steps("pre_tokenizer")
        if steps in ([escape], [escape, at_spaces]):  # The split does nothing, as no space is left.
            return False
        if steps == [{"type": "Prepend", "prepend": SPACE}, escape]:
            spaced = [token["content"] for token in self.tokenizer_json["added_tokens"] if token["normalized"]]
            self._require(not spaced, f"it finds {' and '.join(spaced[:3])} only after a space (normalized=True)")
            return True
        metaspace = {"type": "Metaspace", "replacement": SPACE, "split": False}
        self._require(len(steps) == 1 and metaspace.items() <= steps[0].items(), f"it prepares a text with {steps}")
        if (scheme := steps[0]["prepend_scheme"]) == "never":
            return False
        # Neither choice matches on every text, so take the one that matches on a conversation.
        added = "|".join(re.escape(token["content"]) for token in self.tokenizer_json["added_tokens"]) or "(?!)"
        stretches = enumerate(re.split(added, self.chat or "text"))
        choices = {(n == 0 or scheme == "always") and text[0] != " " for n, text in stretches if text}
        self._require(len(choices) == 1, f"its prepend_scheme={scheme} puts a space before only parts of a chat")
        adds_space = choices.pop()
        self._warn(
            "text that begins with a space or has special tokens in it"
            if adds_space
            else "the first word of a prompt that is not in the chat template"
        )
        return adds_space

    def _scores(self, tokens: list[str]) -> list[float]:
        """Turn merge ranks into scores. llama.cpp joins any two neighbours that form a token, highest score first."""
        model, added = self.tokenizer_json["model"], {token["content"] for token in self.tokenizer_json["added_tokens"]}
        vocabulary, merges = model["vocab"], {(left, right) for left, right in model["merges"]}
        for token in vocabulary.keys() - added:
            for left, right in _splits(token):
                if (left, right) not in merges and left in vocabulary and right in vocabulary:
                    self._require(
                        {left, right} & added, f"it has the token {token!r} but no merge of {left!r} and {right!r}"
                    )
        order = [token for token, _ in itertools.groupby(map("".join, model["merges"]))]
        ranks = {token: rank for rank, token in reversed(list(enumerate(order)))}
        # SentencePiece gives one score to all runs of spaces, so their merges are mixed.
        apart = [each for n, each in enumerate(order) if ranks[each] != n and len(set(each)) > 1 and each not in added]
        self._require(not apart, f"its merges give the token {apart[:1]} more than one rank")
        return [-float(ranks.get(token, len(order))) for token in tokens]

    def _stripping_keys(self) -> Keys:
        """Handle added tokens that strip the spaces beside them, which llama.cpp does only in a model named Phi-3."""
        added = self.tokenizer_json["added_tokens"]
        left, right, alone = (
            {token["content"] for token in added if token[key]} for key in ("lstrip", "rstrip", "single_word")
        )
        self._require(not alone, f"it has single_word=True for {' and '.join(sorted(alone)[:3])}")
        names = {token["content"] for token in added}
        if not left and "</s>" in right and names >= _UNSTRIPPED_IN_PHI3 and right == names - _UNSTRIPPED_IN_PHI3:
            return {"general.name": "phi3"}
        beside = [rf"\s{re.escape(name)}" for name in left] + [rf"{re.escape(name)}\s" for name in right]
        if beside:
            found = re.search("|".join(beside), self.chat or "")
            self._require(not found, f"it strips the space in {found and found[0]!r} (lstrip or rstrip)")
            self._warn(f"spaces next to special tokens such as {min(left | right)}")
        return {}

    def _merges(self) -> list[str]:
        return [" ".join(pair) for pair in self.tokenizer_json["model"]["merges"]]

    def _steps(self, stage: str) -> list[Json]:
        def flat(step: Json | None) -> list[Json]:
            if step and step["type"] == "Sequence":
                inner = step.get("normalizers", []) + step.get("pretokenizers", [])
                return list(itertools.chain(*map(flat, inner)))
            return [step] if step else []

        return flat(self.tokenizer_json[stage])

    def _require(self, condition: object, reason: str) -> None:
        if not condition:
            raise UserError(
                f"llama.cpp would split text differently from the tokenizer of {self.label}: {reason}. Export the "
                "model with --out, and serve that folder."
            )

    def _warn(self, where: str) -> None:
        log.warning(f"llama.cpp may split {where} differently from the tokenizer of {self.label}.")


def _splits(token: str) -> Iterator[tuple[str, str]]:
    return ((token[:cut], token[cut:]) for cut in range(1, len(token)))
