"""In the tiny model, should a triangle wrap, or its long lines be scaled down or up?

Reported at 1,000 steps: wrapped 3.510 bits per character, open 3.538, within seed noise.
Cost: about 2 minutes a run on two CPU cores with --compile=true, and 4 without.
"""

base = "shapes.py"
max_iters = 1000
ffn = dict(kind="triangle", layout="wrap")

seeds = [1, 2, 3]
arms = {
    "open": dict(ffn="triangle"),
    "wrap": dict(ffn=ffn),
    "lowered": dict(ffn=dict(kind="triangle", profile="lowered")),
    "lowered_mean1": dict(ffn=dict(kind="triangle", profile="lowered_mean1")),
    "reversed": dict(ffn=dict(kind="triangle", profile="reversed")),
    "reversed_mean1": dict(ffn=dict(kind="triangle", profile="reversed_mean1")),
}
