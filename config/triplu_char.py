"""Does a product of three projections beat SwiGLU, on TinyStories by characters?

Reported best validation loss: TriPLU 1.0637, degree 4 1.0780, SwiGLU 1.1017, degree 2 1.1026. The
TriPLU paper gives no block size, steps, schedule, widths or α; those are ours.
Cost: 20M tokens through 0.25M parameters a run, about a quarter of an hour on 2 CPU cores.
Our headline, from blocks half as long:
    python study.py config/triplu_char.py --block_size=64 --eval_interval=1000 --compile=true
"""

dataset = "tinystories"
ffn = "triplu"
n_layer = 2
n_head = 2
n_embd = 96
block_size = 128

learning_rate = 3e-4
weight_decay = 0.1
batch_size = 32
max_iters = 5000
eval_interval = 500

seeds = [1, 2, 3]
target_loss = 1.10
arms = {
    "swiglu": dict(ffn="swiglu"),  # hidden 256
    "degree2": dict(ffn=dict(kind="product", degree=2)),  # 256
    "triplu": dict(ffn="triplu"),  # 192
    "degree4": dict(ffn=dict(kind="product", degree=4)),  # 153
}
