"""Does a triangle need all three sweeps at every step, and would a fourth direction help?

Reported at 4,000 steps: transformer 2.726; wrapped 2.739, with two sweeps of three 2.866 in turn
and 2.854 at random; open 2.778, 2.879 and 2.891; square 2.754, in pairs 2.781. At 1,000 steps
uneven strengths cost about half as much as skipping a sweep.
Cost: about half an hour a run on two CPU cores.
"""

base = "pyramid.py"
ffn = "square"

_wrap = dict(kind="triangle", layout="wrap")
_open = dict(kind="triangle", layout="open")
_two_of_three = [(1.5, 1.5, 0), (0, 1.5, 1.5), (1.5, 0, 1.5)]
_uneven = [(1.5, 1, 0.5), (1, 0.5, 1.5), (0.5, 1.5, 1)]

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "wrap": dict(ffn=_wrap),
    "wrap_2of3": dict(ffn=dict(_wrap, strengths=_two_of_three)),
    "wrap_2of3_random": dict(ffn=dict(_wrap, strengths=_two_of_three, order="random")),
    "wrap_uneven": dict(ffn=dict(_wrap, strengths=_uneven)),
    "open": dict(ffn=_open),
    "open_2of3": dict(ffn=dict(_open, strengths=_two_of_three)),
    "open_2of3_random": dict(ffn=dict(_open, strengths=_two_of_three, order="random")),
    "open_uneven": dict(ffn=dict(_open, strengths=_uneven)),
    "square": dict(ffn="square"),
    "square_pairs": dict(ffn=dict(kind="square", product="pairs")),
}
