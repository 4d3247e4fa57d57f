"""Does TriPLU lead with Byte-BPE tokens, at 7M parameters? Also try --dataset=wikitext2.

Reported: lower validation and heldout bits per byte on both texts, at a low learning rate. The
TriPLU paper gives no batch, steps, learning rate or prefix for this study; those are ours.
Cost: 20M tokens through 7M parameters a run, which wants a GPU.
"""

dataset = "tinystories_bpe_50mb"
n_layer = 8
n_head = 4
n_embd = 256
block_size = 128
ffn = dict(kind="triplu", hidden=576, alpha=5.0, learn_alpha=True)

learning_rate = 1e-4
weight_decay = 0.1
batch_size = 32
max_iters = 5000
eval_interval = 500

unit = "bpb"
seeds = [1, 2, 3]
arms = {"swiglu": dict(ffn=dict(kind="swiglu", hidden=768)), "triplu": dict(ffn=ffn)}
