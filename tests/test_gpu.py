"""On a GPU the layers must give what they give on the CPU, where they are held to plain loops."""

import copy

import pytest
import torch

import bench
import model_pyramid
import model_shapes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MODELS = [(model_shapes, kind) for kind in model_shapes.FFNS]
MODELS += [(model_pyramid, kind) for kind in model_pyramid.FFNS]


def logits_and_gradients(model, idx, dtype=None):
    with torch.autocast(idx.device.type, dtype, enabled=dtype is not None):
        logits = model(idx).float()
    gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
    return logits.cpu(), torch.cat([g.flatten() for g in gradients]).cpu()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("file, kind", MODELS, ids=lambda value: getattr(value, "__name__", value))
def test_gpu_matches_cpu(file, kind, compiled):
    torch.manual_seed(0)
    torch.compiler.reset()
    shape = dict(levels=[(3, 2), (1, 6)]) if file is model_pyramid else {}
    model = file.GPT(file.GPTConfig(11, 16, n_layer=2, ffn=kind, **shape))
    on_gpu = copy.deepcopy(model).cuda()
    run = torch.compile(on_gpu, fullgraph=True, dynamic=False) if compiled else on_gpu
    idx = torch.randint(11, (7, 13))
    for step, dtype, tolerance in [(0, None, 1e-4), (1, None, 1e-4), (None, torch.bfloat16, 0.1)]:
        model.set_step(step)
        on_gpu.set_step(step)
        results = logits_and_gradients(run, idx.cuda(), dtype), logits_and_gradients(model, idx)
        for actual, expected in zip(*results):
            assert (actual - expected).norm() < tolerance * expected.norm()


def test_the_fused_sweep_stores_no_products():
    layer = torch.compile(model_shapes.FFNS["triangle"](8, side=128, layout="wrap").cuda())
    x = torch.randn(4096, 8, device="cuda")

    def job():
        layer(x).sum().backward()

    job()
    assert 4 * 4096 * 128 < bench._peak_bytes(job) < 4 * 4096 * 128**2 / 4
