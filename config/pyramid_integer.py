"""Can a model with one-bit weights and 4-bit values run without floats, and lose nothing by it?

The n-gon article simulates few bits in floats, and never trains both together. These sizes and this
learning rate are ours. docs/few_bits.md has the commands that pack these runs and score them in
integers.
Cost: about a quarter of an hour a run on one CPU core, with --compile=true.
"""

base = "pyramid.py"
dataset = "tinystories_2mb"  # whose samples are easy to judge by eye
n_embd = 128
n_layer = 4
ffn = [None] + ["matrix"] * 3
weight_bits = 1
activation_bits = 4

max_iters = 6000
eval_interval = 1000
learning_rate = 3e-3

seeds = [1]
arms = {
    "transformer": dict(ffn="mlp"),
    "matrix_late": dict(ffn=ffn),
}
