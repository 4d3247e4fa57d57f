"""How much sooner can a better recipe reach nanoGPT's loss on Tiny Shakespeare?

The `nanogpt` arm is that project's CPU recipe, which it reports at 1.88 nats. The others add rotary
positions, QK norm, zeroed output projections and Muon. Each has a SwiGLU twin, which separates the
recipe's gain from the FFN's. The `dash` arms have each layer's quickest size from race_sizes.py,
and the fewest steps that reached 1.88. The rest were tuned with TriPLU alone. Every arm evaluates
once, at the end.
For times, run the study with --solo. docs/results.md has the race's command.
Cost: about 40 minutes for the study on 2 CPU cores.
"""

dataset = "shakespeare"
ffn = "triplu"
n_layer = 2
n_head = 2
n_embd = 64
block_size = 64
rotary = True
qk_norm = True
out_std = 0.0

optimizer = "muon"
learning_rate = 7e-3
schedule = "cosine"
min_lr = 0
beta1 = 0.8
beta2 = 0.95
weight_decay = 0.1
batch_size = 16
max_iters = 300
eval_interval = 10_000
dtype = "float32"
compile = False

_long = dict(n_layer=3, n_head=3, n_embd=96, learning_rate=4e-3, max_iters=1600)
_dash = dict(n_layer=1, block_size=32, batch_size=64, learning_rate=1.4e-2)

seeds = [1, 2, 3]
target_loss = 1.88
arms = {
    "nanogpt": dict(
        ffn="mlp",
        n_layer=4,
        n_head=4,
        n_embd=128,
        rotary=False,
        qk_norm=False,
        out_std=0.02 / 8**0.5,  # 0.02 / √(2 · n_layer)
        tie_weights=True,
        optimizer="adamw",
        learning_rate=1e-3,
        min_lr=1e-4,
        warmup_iters=100,
        beta1=0.9,
        beta2=0.99,
        batch_size=12,
        max_iters=2000,
    ),
    "sprint": dict(ffn="triplu"),
    "sprint_swiglu": dict(ffn="swiglu"),
    "sprint_swiglu_scaled": dict(ffn=dict(kind="swiglu", alpha=5)),
    "same_time": dict(_long, ffn="triplu"),
    "same_time_swiglu": dict(_long, ffn="swiglu"),
    "dash": dict(_dash, ffn=dict(kind="triplu", rescale=1), max_iters=275),
    "dash_swiglu": dict(_dash, ffn=dict(kind="swiglu", rescale=1), max_iters=383),
}
