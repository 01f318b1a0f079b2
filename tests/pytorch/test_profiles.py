"""Kernels appear in PyTorch's profiler, named after their function and what they compute."""

import pytest
import torch
from torch.profiler import profile

import fuser_dsl
from fuser_dsl.testing import no_compiles


def ours(action):
    with profile() as profiler:
        action()
    return [event for event in profiler.events() if event.name.startswith("fuser_dsl_")]


def names(action):
    return [
        x.name
        for x in ours(action)
        if x.device_type == torch.autograd.DeviceType.CPU and "_sm_" not in x.name
    ]


def energy(x):
    return (x.exp() * x).sum(-1)


def twin(x):
    return (x.exp() * x).sum(-1)


def test_equal_math_shares_a_kernel_under_each_functions_name(device):
    first, second = fuser_dsl.fuse(energy), fuser_dsl.fuse(twin)
    x = torch.randn(8, 64, device=device)
    for _ in range(4):  # so that the call takes every shortcut
        first(x)
    with no_compiles():
        assert names(lambda: (first(x), second(x))) == [
            "fuser_dsl_energy_exp_mul_sum",
            "fuser_dsl_twin_exp_mul_sum",
        ]
    first(x.requires_grad_()).sum().backward()
    assert names(lambda: first(x).sum().backward())[1].startswith("fuser_dsl_energy_backward_")


def test_a_models_kernels_are_named_after_its_modules():
    torch.compiler.reset()
    layers = torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16, bias=False))
    model, x = torch.compile(layers, backend="fuser_dsl"), torch.randn(4, 16)
    for _ in range(3):
        model(x).sum().backward()
    forward, backward, *_ = names(lambda: model(x).sum().backward())
    assert forward.startswith("fuser_dsl_LayerNorm_sum") and "rsqrt" in forward
    assert backward.startswith("fuser_dsl_LayerNorm_backward_")


def test_any_name_makes_a_plain_symbol():
    def function(x):
        return x.sin()

    function.__name__ = 'größe"(); x'
    (kernel,) = fuser_dsl.fuse(function).explain(torch.ones(8), target="cuda").kernels
    assert kernel.name == "fuser_dsl_gr_e_x_sin"
    assert f" {kernel.name}_sm_" in kernel.code


@pytest.mark.gpu
def test_the_devices_own_row_has_the_name_too():
    def wave(x):
        return (x.cos() * 17).amax(-1)

    fused, x = fuser_dsl.fuse(wave), torch.randn(8, 64, device="cuda")
    fused(x)
    events = ours(lambda: (fused(x), torch.cuda.synchronize()))
    assert any(x.name.startswith("fuser_dsl_wave_cos_mul_max_sm_") for x in events), events
