"""Hugging Face models, tiny and with random weights, against eager in outputs and gradients."""

import copy

import pytest
import torch
from support.eager import calls_of

from fuser_dsl.pytorch.program import observing

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0, use_cache=False)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=24)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            **SIZES, intermediate_size=24, num_key_value_heads=1, use_cache=False
        )
    ),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic"
        )
    ),
}


def batch(name, device):
    if name == "resnet":
        images = torch.randn(3, 3, 16, 16, device=device)
        return {"pixel_values": images, "labels": torch.tensor([0, 1, 1], device=device)}
    tokens = torch.randint(50, (3, 6), device=device)
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_statistics_match_eager(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch._dynamo.reset()
    ours = MODELS[name]().to(device).train(name == "resnet")  # the others have dropout
    theirs, inputs = copy.deepcopy(ours), batch(name, device)

    def step(model, run):
        output = run(**inputs)
        output.loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        return output.loss, output.logits, gradients, dict(model.named_buffers())

    with observing() as programs:
        results = step(ours, torch.compile(ours, backend="fuser_dsl"))
    torch.testing.assert_close(results, step(theirs, theirs), rtol=1e-3, atol=1e-5)
    assert sum(len(program.fusions) for program in programs) >= 6
    assert not {"add", "mul", "sum", "mean", "rsqrt", "gather"} & set(calls_of(programs))


@pytest.mark.slow
def test_pretrained_distilgpt2_generates_the_same_tokens():
    """It downloads the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = tokenizer("A compiler that fuses kernels", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    model.forward = torch.compile(model.forward, backend="fuser_dsl")
    with observing() as programs:
        assert torch.equal(model.generate(**prompt, max_new_tokens=20, do_sample=False), expected)
    assert sum(len(program.fusions) for program in programs) > 20 * 6
