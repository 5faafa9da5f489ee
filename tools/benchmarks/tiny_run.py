"""A run that needs no download: a small model from scratch, on the quickstart's data, a token a byte."""

import json
from pathlib import Path
from typing import Any

from tools.benchmarks.byte_tokenizer import byte_tokenizer


def tiny_run_arguments(scratch: Path) -> list[str]:
    byte_tokenizer().save_pretrained(scratch / "tokenizer")
    return [
        "name=horizon",
        "initialization=null",
        "model={vocab_size:264,hidden_size:64,intermediate_size:128,num_hidden_layers:2,num_attention_heads:4}",
        f"data.collator.tokenizer_url={scratch / 'tokenizer'}",
        "data.collator.max_length=256",
        "data.collator.cluster_length=4",
        "data.dataset.path=builtin:orders",
        "trainer.global_batch_size=3",
        "trainer.frozen=[]",
        "trainer.groups.slow.lr=3e-3",
    ]


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
