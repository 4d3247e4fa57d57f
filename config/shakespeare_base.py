"""Can a CPU reach the loss that nanoGPT reports from a GPU, 1.4697 on Tiny Shakespeare?

The recipe was searched for on seed 0, with TriPLU. Each other arm changes one of its parts.
Cost: about 3 minutes a run on 2 CPU cores.
"""

base = "shakespeare_char.py"
ffn = dict(kind="triplu", rescale=1)
n_layer = 3
n_head = 2
n_embd = 96
block_size = 256
look_back = 2

learning_rate = 5e-3
schedule = "linear"
weight_decay = 0.5
batch_size = 8
even_batches = True
max_iters = 1600
dtype = "auto"  # the race fixes these two, but here a GPU may choose for itself
compile = "auto"

seeds = [11, 12, 13]
target_loss = 1.4697
arms = {
    "best": {},
    "no_look_back": dict(look_back=0),
    "random_batches": dict(even_batches=False),
    "cosine": dict(schedule="cosine"),
    "dropout": dict(dropout=0.1),
    "adamw": dict(optimizer="adamw"),
    "bfloat16": dict(dtype="bfloat16"),
}
