"""Tiny vision-language models with seeded weights, rows with images, and what transformers makes of them.

`python -m tests.support.vision` stores their tensors' shapes and the rows' losses, for the tests without PyTorch.
"""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import families, peer
from tests.support.runs import SftRun
from tests.support.templates import published
from tests.support.tiny import write_rows

STORED = peer.STORED.with_name("vision_values.json")
_TOKENS = {
    "idefics3": ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"],
    "qwen3_5": ["<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma3": ["<bos>", "<end_of_turn>", "<image_soft_token>", "<start_of_image>", "<end_of_image>", "<start_of_turn>"],
    "gemma4": ["<bos>", "<turn|>", "<|image|>", "<|image>", "<image|>", "<|turn>", "<|channel>", "<channel|>"],
}
_TEMPLATES = {"idefics3": "smolvlm", "qwen3_5": "qwen3_5_nothink", "gemma3": "gemma3", "gemma4": "gemma4"}
END, IMAGE, START_OF_IMAGE, END_OF_IMAGE = range(259, 263)
_TOWER = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def _text(name, **changes):
    own = {"vocab_size": 272, "vocab_size_per_layer_input": 272, "max_position_embeddings": 1024, "pad_token_id": 3}
    return families.CONFIGS.get(name, families.COMMON | {"model_type": name}) | own | changes


def _gemma4(text, **vision):
    tower = _TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256} | vision
    marks = {"image_token_id": IMAGE, "boi_token_id": START_OF_IMAGE, "eoi_token_id": END_OF_IMAGE}
    return {"model_type": "gemma4", "text_config": text, "vision_config": tower, **marks}


def _qwen(model_type):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}
    tower = {"hidden_size": 24, "intermediate_size": 40, "depth": 2, "num_heads": 2, "patch_size": 4}
    return {
        "model_type": model_type,
        "text_config": _text(model_type, num_hidden_layers=2, rope_parameters=rope),
        "vision_config": tower | {"out_hidden_size": 32, "num_position_embeddings": 25},
        "image_token_id": IMAGE,
    }


CONFIGS = {
    "idefics3": {
        "model_type": "idefics3",
        "text_config": _text("llama", num_hidden_layers=2),
        "vision_config": _TOWER | {"image_size": 16},
        "image_token_id": IMAGE,
        "scale_factor": 2,
    },
    "qwen3_5": _qwen("qwen3_5"),
    "qwen3_5_moe": _qwen("qwen3_5_moe"),
    # Its images, of 16 tokens, are longer than its window of 9.
    "gemma3": {
        "model_type": "gemma3",
        "text_config": _text("gemma3", num_hidden_layers=2, final_logit_softcapping=None),
        "vision_config": _TOWER | {"image_size": 32, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "image_token_index": IMAGE,
        "boi_token_index": START_OF_IMAGE,
        "eoi_token_index": END_OF_IMAGE,
    },
    "gemma4": _gemma4(_text("gemma4"), use_clipped_linears=True),
    "gemma4_large": _gemma4(_text("gemma4_keys_as_values", use_bidirectional_attention="vision"), standardize=True),
}
_PROCESSORS = {
    "idefics3": {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 32},
        "max_image_size": {"longest_edge": 16},
        **_COLOURS,
    },
    "qwen3_5": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 128, "longest_edge": 4096},
        "patch_size": 4,
        **_COLOURS,
    },
    "gemma3": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}, **_COLOURS},
    "gemma4": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
}
SGD = "trainer.groups.slow={_target_:optax.sgd,lr:1,warmup_steps:0,decay_steps:0}", "trainer.max_grad_norm=null"
SIZES = {"wide.png": (45, 18), "tall.png": (17, 40), "small.png": (9, 8), "large.png": (70, 62)}


def kind_of(name):
    return next(kind for kind in _TOKENS if name.startswith(kind))


def tokenizer_of(name):
    """Line breaks merge, so it matters whether those around an image are tokenised with their neighbours."""
    kind, letters = kind_of(name), bytes_to_unicode()
    vocabulary, newline = {letter: byte for byte, letter in letters.items()}, letters[10]
    merges = [(newline, newline), (2 * newline, newline)]
    backend = Tokenizer(models.BPE(vocabulary | {2 * newline: 256, 3 * newline: 257}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens := _TOKENS[kind])
    marks = dict(zip(("image_token", "boi_token", "eoi_token"), tokens[2:], strict=False)) if "gemma" in kind else {}
    if kind == "gemma4":
        marks |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=published(_TEMPLATES[kind]),
        bos_token=tokens[0],
        eos_token=tokens[1],
        pad_token=letters[3],
        extra_special_tokens=marks,
    )


def _tensor(name, shape):
    if name.endswith(("_min", "_max")):  # Gemma 4 clips at these, which must be narrow enough to matter.
        return np.full(shape, 1.5 if name.endswith("_max") else -1.25, np.float32)
    return families.random_tensor(name, shape)


def write_model(folder, name, shapes=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[kind_of(name)]))
    lengths = {"idefics3": {"image_seq_len": 4}, "gemma3": {"image_seq_length": 16}}
    (folder / "processor_config.json").write_text(json.dumps(lengths.get(name, {})))
    tensors = {tensor: _tensor(tensor, shape) for tensor, shape in (shapes or stored(name)["shapes"]).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer_of(name).save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState([seed, width, height]).randint(0, 256, (height, width, 3), np.uint8))


def asking(*parts):
    """A user's message, in which `None` stands for an image."""
    content = [{"type": "image"} if each is None else {"type": "text", "text": each} for each in parts]
    return {"role": "user", "content": content}


def saying(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


ROWS = [
    {"messages": [asking(None, "What is it?"), saying("Noise.")], "images": ["wide.png"]},
    {"messages": [asking("Hello"), saying("Hello to you.")]},
    {"messages": [asking("Is", None, None, "alike?"), saying("Not at all.")], "images": ["tall.png", "small.png"]},
    {"messages": [asking(None, "What is it?"), saying("Noise.")], "images": ["large.png"]},
]


def as_pair(row):
    return row | {
        "messages": None,
        "prompt": row["messages"][:1],
        "chosen": row["messages"][1:],
        "rejected": [saying("No.")],
    }


REWARDS = """
import json, pathlib

def parity(completion_ids, **_):
    with pathlib.Path(__file__).with_suffix(".jsonl").open("a") as file:
        file.writelines(json.dumps(ids) + "\\n" for ids in completion_ids)
    return [float(sum(ids) % 5) for ids in completion_ids]
"""


def grpo_keys(run):
    """The reward appends each answer's ids to `rewards.jsonl` beside the data."""
    (file := run.data.with_name("rewards.py")).write_text(REWARDS)
    sizes = "trainer.num_generations=3", "data.collator.max_completion_length=4"
    return "recipe=grpo", f"trainer.rewards=[{file}:parity]", *sizes


def write_data(folder, rows=ROWS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        noise(*size).save(folder / name)
    return write_rows(folder / "rows.jsonl", rows)


class ImageRun(SftRun):
    @classmethod
    def within(cls, folder, name, rows=ROWS):
        return cls(folder / "run", write_model(folder / "model", name), write_data(folder / "data", rows))

    def sibling(self, name):
        return ImageRun(self.folder.with_name(name), self.model, self.data)

    def arguments(self, *overrides):
        own = "data.collator.max_length=null", "trainer.micro_batch_tokens=512", "data.shuffle=false"
        return super().arguments(*own, "trainer.epochs=null", "trainer.max_steps=1", *overrides)


@functools.cache
def stored(name):
    return json.loads(STORED.read_text())[name]


def load(folder):
    import torch
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def processor_of(folder):
    """transformers' whole processor. Those of Qwen3.5 and Gemma 4 get no part for videos, which needs torchvision."""
    import transformers as library

    kind = kind_of(json.loads((folder / "config.json").read_text())["model_type"])
    if kind in ("idefics3", "gemma3"):
        return library.AutoProcessor.from_pretrained(folder)
    whole = library.Qwen3VLProcessor if kind == "qwen3_5" else library.Gemma4Processor
    lenient = type("Lenient", (whole,), {"check_argument_for_proper_class": lambda *_: None})
    pixels, tokenizer = (each.from_pretrained(folder) for each in (library.AutoImageProcessor, library.AutoTokenizer))
    others = {"video_processor": None} | ({"feature_extractor": None} if kind == "gemma4" else {})
    return lenient(image_processor=pixels, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **others)


def peer_inputs(processor, messages, images, is_prompt=False):
    text = processor.apply_chat_template(messages, add_generation_prompt=is_prompt, tokenize=False)
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def peer_log_probs(model, processor, row, folder, ids=None):
    """The log-probabilities of a row's last answer, or of `ids`, after the prompt that a server builds."""
    import torch

    *prompt, answer = row["messages"]
    inputs = dict(peer_inputs(processor, prompt, [Image.open(folder / each) for each in row.get("images", [])], True))
    tokenizer = processor.tokenizer
    space = " " * (model.config.model_type == "idefics3")
    text = space + answer["content"][0]["text"] + tokenizer.eos_token
    ids = torch.tensor([ids or tokenizer.encode(text, add_special_tokens=False)])
    added = {"input_ids": ids, "attention_mask": 1 + 0 * ids, "token_type_ids": 0 * ids, "mm_token_type_ids": 0 * ids}
    inputs |= {name: torch.cat([inputs[name], more], 1) for name, more in added.items() if name in inputs}
    logits = model(**inputs, use_cache=False).logits[0, -ids.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids.T)[:, 0]


def compute(name, scratch):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[name])))
    AutoModelForImageTextToText.from_config(config).save_pretrained(scratch / "blank")
    shapes = {tensor: list(array.shape) for tensor, array in load_file(scratch / "blank/model.safetensors").items()}
    folder, data = write_model(scratch / name, name, shapes), write_data(scratch / "data")
    model, processor = load(folder), processor_of(folder)
    return {
        "shapes": shapes,
        "log_probs": [peer_log_probs(model, processor, row, data.parent).tolist() for row in ROWS],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        STORED.write_text(json.dumps({name: compute(name, Path(folder)) for name in CONFIGS}) + "\n")
