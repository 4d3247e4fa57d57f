"""Do blocks 1-2 want a feed-forward layer at all? Remove it, or give it a gain that starts at zero.

The n-gon article reports, for one seed and 1,000 steps: transformer 3.350, and the rest as noted
below. No gain grew beyond 0.11. A gain for each channel (LayerScale) is a test that the article
only names.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250

_flat = dict(n_embd=184, attn_width=128)
_wide = dict(kind="matrix", side=30)
_narrow_gelu = [dict(kind="mlp", hidden=side**2) for side in (11, 11, 13, 13)]
_stairs = dict(kind="staircase", anchor="cell")
_wrap = dict(kind="triangle", layout="wrap")
_2of3 = dict(_wrap, strengths=[(1.5, 1.5, 0), (0, 1.5, 1.5), (1.5, 0, 1.5)])


def _gained(early: dict, late: str = "matrix", **size: int) -> list:
    return [dict(early, rezero=True, **size)] * 2 + [late] * 4


ffn = _gained(dict(kind="matrix"))

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "transformer_late": dict(_flat, ffn=[None, None] + ["mlp"] * 4),  # 3.378
    "matrix": dict(ffn="matrix"),  # 3.482
    "matrix_late": dict(ffn=[None, None] + ["matrix"] * 4),  # 3.220
    "gelu_late": dict(ffn=[None, None] + _narrow_gelu),  # 3.321
    "wide": dict(ffn=[_wide] * 2 + ["matrix"] * 4),  # 3.547
    "gain_wide": dict(ffn=_gained(_wide)),
    "gain_matrix": dict(ffn=ffn),  # 3.192
    "gain_channels": dict(ffn=[dict(kind="matrix", rezero="channel")] * 2 + ["matrix"] * 4),
    "gain_staircase": dict(ffn=_gained(_stairs)),  # 3.193
    "gain_queens": dict(ffn=_gained(dict(kind="queens", sides=2))),  # 3.205
    "gain_triangle": dict(ffn=_gained(_wrap)),  # 3.212
    "gain_2of3": dict(ffn=_gained(_2of3)),  # 3.212
    "flat_gain_staircase": dict(_flat, ffn=_gained(_stairs, "mlp", side=27)),  # 3.408
    "flat_gain_queens": dict(
        _flat, ffn=_gained(dict(kind="queens", sides=2), "mlp", side=27)
    ),  # 3.417
    "flat_gain_triangle": dict(_flat, ffn=_gained(_wrap, "mlp", side=64)),  # 3.385
    "flat_gain_2of3": dict(_flat, ffn=_gained(_2of3, "mlp", side=64)),  # 3.389
}
