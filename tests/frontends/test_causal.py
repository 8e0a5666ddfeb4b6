import numpy as np
import pytest
import torch
import transformers

import qcompiler as qc
from tests.decoders import VOCABULARY, Loop, text, tokenizer
from tests.graphs import sqnr

IDS = np.random.default_rng(0).integers(VOCABULARY, size=(4, 128))
CONFIGS = {
    "qwen2": transformers.Qwen2Config(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, initializer_range=0.1,
    ),
    "gpt2": transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, n_positions=64, initializer_range=0.1
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CONFIGS)
def test_a_causal_model_or_its_folder_is_exported_with_a_cache_and_rotated(name, tmp_path):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval().requires_grad_(False)
    for vector in (each for each in module.parameters() if each.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    (tmp_path / "text.txt").write_text(text(IDS))
    if name == "gpt2":
        module.save_pretrained(tmp_path / "model")
        tokenizer().save(str(tmp_path / "model" / "tokenizer.json"))
        result = qc.quantize(tmp_path / "model", tmp_path / "text.txt")
    else:
        result = qc.quantize(module, tmp_path / "text.txt", tokenizer=tokenizer())
    assert [each.name for each in result.model.graph.output][:3] == ["logits", "present.0.key", "present.0.value"]
    assert "rotated" in result.report.form and not result.report.violations
    assert all(layer.integer_kernel for layer in result.report.layers if layer.weights)
    assert all(layer.input == "dynamic uint8" for layer in result.report.layers if layer.weights)
    assert sum(node.op_type == "Attention" for node in result.model.graph.node) == 2
    loop, ids = Loop(result.model), IDS[:3, :20]
    got = np.concatenate([loop(part) for part in np.split(ids, [1, 18, 19], 1)], 1)
    assert sqnr(module(torch.from_numpy(ids)).logits.numpy(), got) > 25


def test_a_folder_with_no_causal_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(qc.ModelError, match="holds no causal model"):
        qc.quantize(tmp_path, weight_bits=4)
