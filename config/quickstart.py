"""A first TriPLU model, on the language reference that ships with Python: no download.

Cost: about a minute on 2 CPU cores. The recipe is that of shakespeare_char.py, not the TriPLU
paper's.
"""

dataset = "python_docs"
ffn = "triplu"
n_layer = 2
n_head = 2
n_embd = 96
block_size = 64
rotary = True
qk_norm = True
out_std = 0.0

optimizer = "muon"
learning_rate = 5e-3
schedule = "cosine"
min_lr = 0
beta1 = 0.8
beta2 = 0.95
batch_size = 16
max_iters = 700
eval_interval = 100

seeds = [1, 2, 3]
tune = {"learning_rate": [2.5e-3, 5e-3, 1e-2]}  # for study.py: each arm gets its own best
arms = {  # rescale gives both layers the same initial scale
    "swiglu": dict(ffn=dict(kind="swiglu", rescale=1)),
    "triplu": dict(ffn=dict(kind="triplu", rescale=1)),
}
