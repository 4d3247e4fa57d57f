"""The search for a better recipe than shakespeare_base.py, on seed 0 and the validation text.

Most arms have as many steps as fit into about the base recipe's time. The arms whose names begin
with "long" look for a recipe of about three times that time, and "4x128" takes a quarter more.
Cost: 25 runs, of 5 to 20 minutes on one CPU core.
"""

base = "shakespeare_base.py"
seeds = [0]


def _triplu(**options):
    return dict(kind="triplu", rescale=1) | options


arms = {
    "5x64": dict(n_layer=5, n_embd=64, n_head=1, max_iters=1680),
    "4x80": dict(n_layer=4, n_embd=80, n_head=1),
    "4x96_thin": dict(n_layer=4, n_head=1, ffn=_triplu(hidden=128), max_iters=1820),
    "4x64": dict(n_layer=4, n_embd=64, n_head=1, max_iters=2130),
    "no_qk_norm": dict(qk_norm=False, max_iters=1870),
    "batch_4": dict(batch_size=4, max_iters=3050, learning_rate=3.5e-3),
    "look_back_4": dict(look_back=4, max_iters=1640),
    "momentum": dict(beta1=0.9, beta2=0.99, max_iters=1680),
    "long": dict(n_layer=4, n_embd=128, learning_rate=4e-3, weight_decay=0.8, max_iters=2900),
    "more_steps": dict(max_iters=1700),
    "3x128": dict(n_embd=128, max_iters=1240),
    "4x96": dict(n_layer=4, max_iters=1300),
    "4x96_thin_2_heads": dict(n_layer=4, ffn=_triplu(hidden=128), max_iters=1560),
    "batch_6": dict(batch_size=6, learning_rate=4e-3, max_iters=2200),
    "less_decay": dict(weight_decay=0.25, max_iters=1700),
    "more_decay": dict(weight_decay=1.0, learning_rate=4e-3, max_iters=1700),
    "look_back_1": dict(look_back=1, max_iters=1760),
    "tied": dict(tie_weights=True, max_iters=1700),
    "warm_up": dict(warmup_iters=50, learning_rate=6e-3, max_iters=1700),
    "long_more_decay": dict(
        n_layer=4, n_embd=128, learning_rate=3e-3, weight_decay=1.3, max_iters=2900
    ),
    "4x128": dict(n_layer=4, n_embd=128, learning_rate=4e-3, max_iters=980),
    "3x128_batch_6": dict(n_embd=128, batch_size=6, learning_rate=3.5e-3, max_iters=1560),
    "3x128_low_momentum": dict(n_embd=128, beta1=0.7, learning_rate=4e-3, max_iters=1240),
    "long_4x128": dict(n_layer=4, n_embd=128, learning_rate=3e-3, weight_decay=1.3, max_iters=2400),
    "long_5x112": dict(n_layer=5, n_embd=112, learning_rate=3e-3, weight_decay=1.3, max_iters=2500),
}
