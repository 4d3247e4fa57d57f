"""How low can the loss on Tiny Shakespeare go, if a CPU has three times as long?

It is shakespeare_best.py with a larger model. It reads the text five times, so it needs a strong
weight decay. The arm with SwiGLU keeps every setting that was found with TriPLU.
Cost: about 6 minutes a run on 2 CPU cores, or 10 on one.
"""

base = "shakespeare_best.py"
n_layer = 4
n_embd = 128
learning_rate = 3e-3
weight_decay = 1.3
max_iters = 2400

seeds = [21, 22, 23]
target_loss = 1.42
arms = {"triplu": {}, "swiglu": dict(ffn=dict(kind="swiglu", rescale=1))}
