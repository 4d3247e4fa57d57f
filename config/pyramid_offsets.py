"""Does it help to shift the matrix product of blocks 1-2 by an offset that changes every step?

The n-gon article reports, for one seed and 1,000 steps: transformer 3.350, no offset 3.482, and the
five rules, in the order below, 3.258, 3.275, 3.305, 3.259 and 3.290. They work by making the model
ignore the layer.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250


def _early(*offsets: tuple[int, int]) -> list:
    return [dict(kind="matrix", offsets=[(0, 0), *offsets])] * 2 + ["matrix"] * 4


ffn = _early((2, 1))

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "matrix": dict(ffn="matrix"),
    "x2_y1": dict(ffn=_early((2, 1))),
    "four_states": dict(ffn=_early((0, 1), (1, 0), (1, 1))),
    "x1_y1": dict(ffn=_early((1, 1))),
    "x2_y2": dict(ffn=_early((2, 2))),
    "three_states": dict(ffn=_early((1, 1), (2, 2))),
}
