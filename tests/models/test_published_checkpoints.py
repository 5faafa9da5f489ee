"""A published checkpoint beside transformers. Add a name to compare another, which takes about 6 bytes a weight."""

import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support import peer
from tests.support.models import our_logits

pytestmark = [pytest.mark.peer, pytest.mark.long]

CONVERSATION = [
    {"role": "user", "content": "Why does bread go stale faster in the fridge than on the counter?"},
    {"role": "assistant", "content": "Its starch recrystallises fastest just above freezing, which firms the crumb."},
]


@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m"])
def test_the_logits_of_a_conversation_are_those_of_transformers(name, user_env, tmp_path):
    files = ["*.json", "*.safetensors", "*.jinja"]
    script = f"from huggingface_hub import snapshot_download as get; print(get({name!r}, allow_patterns={files}))"
    folder = subprocess.check_output([sys.executable, "-c", script], env=user_env, text=True).strip()
    tokens = np.array([AutoTokenizer.from_pretrained(folder).apply_chat_template(CONVERSATION)["input_ids"]])
    positions = np.arange(tokens.size)[None]
    found = our_logits(folder, tokens, positions)
    np.testing.assert_allclose(found, peer.logits(folder, tokens, positions), rtol=0, atol=5e-4)
