"""triplu_bpe.py's question, at a size that a CPU can carry.

Reported: lower validation and heldout bits per byte on both texts, at a low learning rate. This
model has half the layers and 3/8 of the width. Its learning rate is the one that the TriPLU paper
uses at this width, and the hidden sizes keep the paper's 3 and 2.25 times the width. α is
initialised to the layer's default, 13, by the rule that gives the paper's 5 at its width.
Cost: 1.5M tokens through 0.6M parameters a run, about 2 minutes on one CPU core.
"""

base = "triplu_bpe.py"

dataset = "tinystories_bpe"
n_layer = 4
n_embd = 96
block_size = 64
ffn = dict(kind="triplu", hidden=216, learn_alpha=True)

learning_rate = 3e-4
batch_size = 16
max_iters = 1500
eval_interval = 500
compile = True

arms = {"swiglu": dict(ffn=dict(kind="swiglu", hidden=288)), "triplu": dict(ffn=ffn)}
