"""Does a shaped array of weights beat an MLP with as many weights, in a tiny model?

Reported, in bits per character on the n-gon article's own text: MLP 3.389, SwiGLU 3.325, bilinear
3.301, triangle 3.374 (one sweep 3.344), cube 3.350, hexagonal convolution 3.324 (wrapped 3.289).
The tetrahedron was too slow to judge.
Cost: about 3 minutes a run on two CPU cores with --compile=true, and 2 to 7 without.
"""

model = "shapes"
dataset = "tinystories_2mb"
n_layer = 2
n_head = 4
n_embd = 64
ffn = "triangle"

max_iters = 1500
eval_interval = 250
batch_size = 32
block_size = 64
learning_rate = 3e-3
schedule = "one_cycle"
weight_decay = 0.01
decay_all = True
grad_clip = 1.0
unit = "bpc"

# Each layer sizes itself to the MLP's weights; at this width that gives the article's sizes.
seeds = [1, 2, 3]
arms = {
    "mlp": dict(ffn="mlp"),
    "swiglu": dict(ffn="swiglu"),
    "bilinear": dict(ffn="bilinear"),
    "triangle": dict(ffn="triangle"),
    "triangle_one_sweep": dict(ffn=dict(kind="triangle", sweeps=1)),
    "triangle_wrap": dict(ffn=dict(kind="triangle", layout="wrap")),
    "cube": dict(ffn="cube"),
    "tetrahedron": dict(ffn="tetrahedron"),
    "hexconv": dict(ffn="hexconv"),
    "hexconv_wrap": dict(ffn=dict(kind="hexconv", wrap=True)),
}
