"""Can a hexagonal pyramid whose layers multiply match a transformer, per step and per second?

Reported at 4,000 steps, in bits per character on the n-gon article's own text: transformer 2.726,
wrapped triangle 2.739, open triangle 2.778. matrix_late led the transformer by 0.13 at 1,000 steps
and by 0.03 at 2,000, and was not run longer. matrix_narrow is the article's untried "obvious next
design". swiglu_narrow is our control for it, with SwiGLU in place of the products.
Cost: 15 to 30 minutes a run on a CPU.
"""

model = "pyramid"
dataset = "python_source"
n_layer = 6
n_head = 4
ffn = [None, None] + ["matrix"] * 4

max_iters = 4000
eval_interval = 400
batch_size = 16
block_size = 64
learning_rate = 1e-3
schedule = "one_cycle"
weight_decay = 0.01
decay_all = True
grad_clip = 1.0
unit = "bpc"

_swiglu = dict(kind="model_shapes:SwiGLU", hidden=486)  # as many weights as a matrix of side 27

# Without n_embd the model is the pyramid, 938 -> 762 -> 592 wide; with it, flat.
seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "triangle_wrap": dict(ffn=dict(kind="triangle", layout="wrap")),
    "triangle_open": dict(ffn=dict(kind="triangle", layout="open")),
    "matrix": dict(ffn="matrix"),
    "matrix_late": dict(ffn=ffn),
    "matrix_narrow": dict(n_embd=184, attn_width=128, ffn=ffn),
    "swiglu_narrow": dict(
        n_embd=184, attn_width=128, ffn=[None, None] + [_swiglu] * 4, ffn_init="model"
    ),
}
