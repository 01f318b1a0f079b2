"""Every kernel of a training step of real models passes FUSER_DSL_CHECK."""

import pytest
import torch

from fuser_dsl import stats, testing

transformers = pytest.importorskip("transformers")


def gpt2(scale):
    config = transformers.GPT2Config(
        n_layer=2, n_embd=48 * scale, n_head=4, vocab_size=503 * scale, n_positions=512
    )
    tokens = torch.randint(config.vocab_size, (scale, 31 * scale))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def resnet(scale):
    config = transformers.ResNetConfig(
        embedding_size=8 * scale,
        hidden_sizes=[8 * scale, 16 * scale],
        depths=[1, 1],
        layer_type="basic",
        num_labels=10,
    )
    images = torch.randn(4 * scale, 3, 28 * scale, 28 * scale)
    batch = {"pixel_values": images, "labels": torch.randint(10, (len(images),))}
    return transformers.ResNetForImageClassification(config), batch


@pytest.mark.slow
@pytest.mark.parametrize("make", [gpt2, resnet])
def test_a_training_step_in_mixed_precision_passes(make, device, monkeypatch):
    monkeypatch.setenv("FUSER_DSL_CHECK", "1")
    model, batch = make(8 if device == "cuda" else 1)
    model, batch = model.to(device).train(), {name: x.to(device) for name, x in batch.items()}
    optimizer, before = torch.optim.AdamW(model.parameters()), stats()
    with testing.isolated_cache():
        with torch.autocast(device, torch.bfloat16):
            loss = torch.compile(model, backend="fuser_dsl")(**batch).loss
        forward = stats().checked
        loss.backward()
    optimizer.step()
    print(f"{forward - before.checked} kernels forward, {stats().checked - forward} backward")
    assert before.checked + 5 < forward < stats().checked - 5
    assert stats().checked - before.checked >= stats().compiles - before.compiles
    assert all(x.isfinite().all() for x in model.parameters())
