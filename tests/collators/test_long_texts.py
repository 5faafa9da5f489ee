"""A long text goes through the tokenizer in windows, and gets the tokens of the whole."""

import random
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from collators.chat import encoder
from collators.chat.template import Rendering
from tests.support import tiny
from tests.support.runs import ROOT

PIECES = ["the ", "hen", "\n\n", "  ", "12345", "é", "你好", "🙂", "<|im_end|>", "-" * 70, "a" * 150]
PRE_TOKENIZERS = {
    "byte level": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "sentencepiece": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


@pytest.mark.parametrize("kind", PRE_TOKENIZERS)
def test_windows_give_the_ids_and_the_mask_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(encoder, "_WINDOW", 600)
    monkeypatch.setattr(encoder, "_MARGIN", 60)
    text = "".join(random.Random(0).choices(PIECES, [9] * 9 + [1, 1], k=3000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = PRE_TOKENIZERS[kind]
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<|im_end|>"], show_progress=False)
    backend.train_from_iterator([text], trainer)
    encode, whole = encoder.ChatEncoder(PreTrainedTokenizerFast(tokenizer_object=backend)), backend.encode(text)
    ids, mask = encode(Rendering(text, [(500, 9000)]))
    assert ids.tolist() == encode.ids(text).tolist() == whole.ids
    assert mask.tolist() == [end > 500 and start < 9000 for start, end in whole.offsets]


@pytest.mark.long
@pytest.mark.slow
def test_a_row_of_many_megabytes_takes_little_memory(tiny_model, tmp_path):
    script = (
        "import resource, sys, tools.preview; status = tools.preview.main(sys.argv[1:]); "
        "print(status, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)"
    )

    def peak_megabytes(words):
        file = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "q", "answer": "word " * words}])
        arguments = ["name=sft", f"initialization={tiny_model}", f"data.dataset.path={file}"]
        arguments.append("data.collator.max_length=2048")
        status, peak = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=ROOT).split()[-2:]
        assert status == b"0"
        return int(peak)

    assert peak_megabytes(250_000) - peak_megabytes(1) < 120
