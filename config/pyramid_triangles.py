"""Which triangle is best in the pyramid: open, wrapped or windowed, and with which profile?

Reported at 4,000 steps: transformer 2.726, wrapped 2.739, open 2.778, reversed 2.770 and 2.773,
lowered 2.817 (2.789 at mean 1). The window was run for 1,000 steps only, and came last. The final
two arms are tests that the n-gon article proposes and did not run.
Cost: about half an hour a run on two CPU cores.
"""

base = "pyramid.py"
ffn = dict(kind="triangle", layout="wrap")

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "wrap": dict(ffn=ffn),
    "open": dict(ffn="triangle"),
    "window": dict(ffn=dict(kind="triangle", layout="window")),
    "lowered": dict(ffn=dict(kind="triangle", profile="lowered")),
    "lowered_mean1": dict(ffn=dict(kind="triangle", profile="lowered_mean1")),
    "reversed": dict(ffn=dict(kind="triangle", profile="reversed")),
    "reversed_mean1": dict(ffn=dict(kind="triangle", profile="reversed_mean1")),
    "wrap_lowered": dict(ffn=dict(ffn, profile="lowered")),
    # As many products as the open triangle, which separates wrapping from extra work.
    "wrap_small": dict(ffn=[dict(ffn, side=side) for side in (36, 36, 46, 46, 60, 60)]),
    "wrap_late": dict(ffn=[None, None] + [ffn] * 4),
}
