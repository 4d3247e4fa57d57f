"""On a GPU the layers must give what they give on the CPU, where they are held to plain loops."""

import copy

import pytest
import torch
from commands import SMALL_PYRAMID, refusal, run

import model_pyramid
import model_shapes
from nanopoly import bench, train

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
    shape = dict(levels=[(3, 2), (1, 6)]) if file is model_pyramid else {}
    model = file.GPT(file.GPTConfig(11, 16, n_layer=2, ffn=kind, **shape))
    on_gpu = copy.deepcopy(model).cuda()
    ours = torch.compile(on_gpu, fullgraph=True, dynamic=False) if compiled else on_gpu
    idx = torch.randint(11, (7, 13))
    for step, dtype, tolerance in [(0, None, 1e-4), (1, None, 1e-4), (None, torch.bfloat16, 0.1)]:
        model.set_step(step)
        on_gpu.set_step(step)
        results = logits_and_gradients(ours, idx.cuda(), dtype), logits_and_gradients(model, idx)
        for actual, expected in zip(*results):
            assert (actual - expected).norm() < tolerance * expected.norm()


def test_the_fused_sweep_stores_no_products():
    layer = torch.compile(model_shapes.FFNS["triangle"](8, side=128, layout="wrap").cuda())
    x = torch.randn(4096, 8, device="cuda")

    def job():
        layer(x).sum().backward()

    job()
    assert 4 * 4096 * 128 < bench._peak_bytes(job) < 4 * 4096 * 128**2 / 4


def test_the_loop_waits_only_every_tenth_step_and_never_saves_a_nan(tiny, tmp_path, monkeypatch):
    real = train.get_batch

    def get_batch(tokens, step, config):
        torch.cuda.set_sync_debug_mode("error" if 2 <= step < 9 else "default")
        return real(tokens, step, config)

    monkeypatch.setattr(train, "get_batch", get_batch)
    flags = [*tiny, *SMALL_PYRAMID, "--ffn=queens", "--optimizer=muon", "--compile=false"]
    flags += ["--device=cuda", "--eval_interval=99", f"--out_dir={tmp_path}"]
    run(train, *flags, "--max_iters=10")
    good = (tmp_path / "ckpt.pt").read_bytes()
    hot = "--init_from=resume", "--max_iters=50", "--learning_rate=1e30"
    assert "nan at step 12," in refusal(train, *flags, *hot)
    assert (tmp_path / "ckpt.pt").read_bytes() == good


def test_training_allows_tf32_and_evaluation_does_not(tiny, tmp_path):
    seen = set()

    def note(module, inputs):
        seen.add((torch.is_grad_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run(train, *tiny, "--device=cuda", "--compile=false", f"--out_dir={tmp_path}")
    assert (True, True) in seen and (False, False) in seen and (False, True) not in seen


@pytest.mark.parametrize("kind", ["triangle", "queens"])
def test_tables_follow_weights_that_are_assigned_on_the_gpu(kind):
    layer, x = model_pyramid.FFNS[kind](16).cuda(), torch.randn(5, 16, device="cuda")
    with torch.device("meta"):
        loaded = model_pyramid.FFNS[kind](16)
    loaded.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(loaded(x), layer(x)) and loaded.states.now.is_cuda
