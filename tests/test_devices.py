"""What a CPU can check of other devices and systems."""

import platform
import shutil
import subprocess
import sys

import pytest
import torch
from commands import ROOT, SMALL_PYRAMID, posix_only, python, refusal, run
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model_shapes
from nanopoly import hardware, train
from nanopoly.configurator import load_config
from scripts import check_gpu


@pytest.mark.parametrize("flags", [["--optimizer=muon", "--weight_bits=2"], SMALL_PYRAMID])
def test_the_loop_and_its_evaluations_make_no_float64(tiny, tmp_path, monkeypatch, flags):
    wide, real = [], train.get_batch

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            wide.extend(x.dtype == torch.float64 for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    # Until the first batch, tables are still being made on the CPU.
    monkeypatch.setattr(train, "get_batch", lambda *a: (a[1] or wide.clear(), real(*a))[1])
    with Watch():
        run(train, *tiny, *flags, "--max_iters=2", "--eval_tokens=64", f"--out_dir={tmp_path}")
    assert wide and not any(wide)


@pytest.mark.parametrize("device, non_blocking", [("mps", False), ("cuda", True)])
def test_a_batch_is_copied_whole_and_waited_for_on_apples_gpu(monkeypatch, device, non_blocking):
    monkeypatch.setattr(torch.Tensor, "to", lambda x, _, **how: (x.is_contiguous(), how))
    machine = hardware.Machine(torch.device(device), torch.float32, None, False, 1, 2)
    assert machine.take_rows(torch.ones(4, 5)[:, 1:]) == (True, dict(non_blocking=non_blocking))


@pytest.fixture
def gpu_check(tmp_path, monkeypatch):
    """On the CPU, with two layers, no real training, and no time for anything else."""
    real = check_gpu.run_script

    def run_script(report, words, seconds=None):
        if words[0] == "train.py":
            words = ["-c", "print('trained')"]
        real(report, words, seconds)

    monkeypatch.setattr(check_gpu, "run_script", run_script)
    monkeypatch.setattr(check_gpu, "LAYERS", ["shapes triangle", "triplu triplu"])
    return "--device=cpu", "--minutes=0", f"--report={tmp_path / 'gpu.txt'}"


@pytest.mark.parametrize("why_not", [None, "Triton is not installed"])
def test_what_the_gpu_check_has_no_time_for_is_left_out_and_is_no_failure(
    gpu_check, tmp_path, monkeypatch, why_not
):
    monkeypatch.setattr(check_gpu, "why_not_compile", lambda *_: why_not)
    run(check_gpu, *gpu_check)
    report = (tmp_path / "gpu.txt").read_text()
    assert report.count(" ok\n") == 2 and "trained" in report
    assert report.count("left out") == (3 if why_not else 4)


def test_a_wrong_layer_fails_the_gpu_check(gpu_check, monkeypatch):
    monkeypatch.setattr(check_gpu, "why_not_compile", lambda *_: "Triton is not installed")
    monkeypatch.setattr(
        model_shapes._Polynomial, "forward", lambda _, h, w: w.sum() * h.repeat(1, 1, 3)
    )
    assert "1 checks failed" in refusal(check_gpu, *gpu_check)


def test_a_gpu_compiles_only_long_runs_and_chooses_the_precision_of_the_recipes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda name: True)
    gpu = torch.device("cuda")

    def compiles(path, n_parameters, **settings):
        return not hardware.why_not_compile(load_config(path, None, settings), gpu, n_parameters)

    if not compiles("quickstart.py", 1, compile=True):
        pytest.skip("cannot compile here")
    assert not compiles("quickstart.py", 240_000) and not compiles("shakespeare_best.py", 350_000)
    assert compiles("shakespeare_long.py", 810_000, max_iters=20_000)
    assert compiles("shakespeare_long.py", 30_000_000)
    for path in ("shakespeare_best.py", "shakespeare_long.py"):
        assert hardware.choose_dtype(load_config(path).dtype, gpu) == torch.bfloat16


def test_attention_never_drops_out_without_gradients(tiny, tmp_path, monkeypatch):
    real, seen = F.scaled_dot_product_attention, set()

    def attention(q, *args, dropout_p, **options):
        seen.add((dropout_p, q.requires_grad))
        return real(q, *args, dropout_p=dropout_p, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    run(train, *tiny, "--dropout=0.1", f"--out_dir={tmp_path}")
    assert seen == {(0.1, True), (0.0, False)}


@pytest.mark.slow
def test_tf32_works_after_either_of_torchs_settings():
    script = """
import torch
from nanopoly.hardware import tf32
matmul = torch.backends.cuda.matmul
new, old = "fp32_precision", "allow_tf32"
for setting in [(new, "tf32"), (new, "ieee"), (old, True), (old, False)]:
    setattr(matmul, *setting)
    before = matmul.fp32_precision
    for allowed in (True, False):
        with tf32(torch.device("cuda"), allowed):
            assert matmul.allow_tf32 == (matmul.fp32_precision == "tf32") == allowed
            assert torch.backends.cudnn.allow_tf32 == allowed
            assert (torch.backends.cudnn.conv.fp32_precision == "tf32") == allowed
        assert matmul.fp32_precision == before and torch.backends.cudnn.allow_tf32
"""
    python("-c", script)


@pytest.mark.slow
@posix_only
def test_no_process_times_out_while_another_prepares_the_data(tiny, tmp_path):
    (tmp_path / "worker.py").write_text("""
import datetime, functools, sys, time
import torch.distributed as dist
from nanopoly import prepare, train
join, real = dist.init_process_group, prepare.prepare
def init_process_group(backend):
    join(backend)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=10))
dist.init_process_group = init_process_group
prepare.prepare = lambda *args, **keys: (time.sleep(12), real(*args, **keys))
train.main(sys.argv[1:])
""")
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc_per_node=2"
    flags = [*tiny, f"--data_dir={tmp_path / 'data'}", f"--out_dir={tmp_path}"]
    env = {"PYTHONPATH": str(ROOT)}
    assert "best:" in python(*torchrun.split(), tmp_path / "worker.py", *flags, env=env)


@posix_only
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_refuses_an_old_python_at_once_and_replaces_a_venv_that_has_one(tmp_path):
    def program(path, body):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def make(python):
        words = ["make", ".venv/installed", f"PYTHON=./{python}"]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)

    for name in ("Makefile", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    old = f'exec "{sys.executable}" -c "import sys; sys.version_info = 3, 10; $2"'
    program(tmp_path / "old", old)
    program(tmp_path / "new", 'echo "$@" >> calls; echo "#!/bin/sh" > .venv/bin/python')
    program(tmp_path / ".venv/bin/python", old)
    refused = make("old")
    assert refused.returncode and "needs Python 3.11" in refused.stderr
    assert not make("new").returncode and "venv --clear" in (tmp_path / "calls").read_text()


@pytest.mark.slow
def test_the_gpu_check_sees_a_wrong_gradient_in_the_compiled_sweep(monkeypatch):
    compile_, backward = torch.compile, model_shapes._Fused.backward
    monkeypatch.setattr(torch, "compile", lambda f, **how: compile_(f, backend="aot_eager", **how))
    assert check_gpu.compare("cpu", "shapes triangle", True).endswith("ok")
    assert check_gpu.compare("cpu", "pyramid hex", True).endswith("ok")
    monkeypatch.setattr(
        model_shapes._Fused, "backward", staticmethod(lambda ctx, g: backward(ctx, 1.01 * g))
    )
    torch.compiler.reset()
    assert check_gpu.compare("cpu", "shapes triangle", True).endswith("FAILED")


COUNT_PAGE_FAULTS = """
import resource
import sys

import torch

import train

faults = []


def get_batch(*args, real=train.get_batch):
    activations = [torch.ones(2**19) for _ in range(16)]  # 32 MB, as in a larger model's step
    del activations
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return real(*args)


train.get_batch = get_batch
train.main([*sys.argv[1:], "--max_iters=40", "--eval_interval=100"])
print((faults[-1] - faults[-21]) / 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tests glibc's allocator")
def test_a_step_reuses_the_memory_of_the_step_before(tiny, tmp_path):
    output = python("-c", COUNT_PAGE_FAULTS, *tiny, f"--out_dir={tmp_path / 'run'}")
    faults_per_step = float(output.split()[-1])
    assert faults_per_step < 100  # it is usually 400 to 1,300 without keep_freed_memory
