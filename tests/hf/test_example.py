import re
import runpy
import sys
from pathlib import Path

import transformers as hf

from tests.hf.families import build

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_lora.py"


def test_the_example_exports_what_plain_transformers_opens(monkeypatch, tmp_path, capsys):
    build("LlamaForCausalLM", vocab_size=384, num_hidden_layers=1).save_pretrained(base := tmp_path / "base")
    hf.ByT5Tokenizer().save_pretrained(base)
    monkeypatch.setattr(sys, "argv", ["example", str(base), str(tmp_path / "tuned")])
    runpy.run_path(str(EXAMPLE))
    assert float(re.search(r"differ by at most (\S+)", capsys.readouterr().out)[1]) < 1e-4
    assert (tmp_path / "tuned/adapter_model.safetensors").exists()
