"""How does each family of layers stand against the transformer after a short run?

Reported at 1,000 steps: removing the layer of blocks 1-2, or giving it a gain, leads by 0.13 to
0.16; offsets and staircases lead by up to 0.09; hexagons trail by 0.20 and random queens by 0.40 or
more. The n-gon article calls this a map of leads, not a ranking: gaps under 0.05 are noise.
Cost: 4 to 12 minutes a run on one CPU core.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250

_transformer = dict(n_embd=184, attn_width=128, ffn="mlp")
_wrap = dict(kind="triangle", layout="wrap")
_two_of_three = [(1.5, 1.5, 0), (0, 1.5, 1.5), (1.5, 0, 1.5)]
_uneven = [(1.5, 1, 0.5), (1, 0.5, 1.5), (0.5, 1.5, 1)]
_moved = dict(kind="local", offsets=[(0, 0), (0, 1), (1, 0), (1, 1)], move="arms")
_narrow_gelu = [dict(kind="mlp", hidden=side**2) for side in (11, 11, 13, 13)]


def _early(layer: dict | None) -> list:
    return [layer] * 2 + ["matrix"] * 4


ffn = _early(dict(kind="matrix", rezero=True))

seeds = [1]
arms = {
    "transformer": _transformer,
    "transformer_late": dict(_transformer, ffn=[None, None] + ["mlp"] * 4),
    "hex": dict(ffn=dict(kind="hex", start="normal", bias="after")),
    "triangle_open": dict(ffn="triangle"),
    "triangle_wrap": dict(ffn=_wrap),
    "triangle_window": dict(ffn=dict(kind="triangle", layout="window")),
    "triangle_2of3": dict(ffn=dict(_wrap, strengths=_two_of_three)),
    "triangle_uneven": dict(ffn=dict(_wrap, strengths=_uneven)),
    "square": dict(ffn="square"),
    "matrix": dict(ffn="matrix"),
    "offset": dict(ffn=_early(dict(kind="matrix", offsets=[(0, 0), (2, 1)]))),
    "staircase": dict(ffn=_early(dict(kind="staircase", tilts=[-1, 0, 1], anchor="cell"))),
    "queens_fixed": dict(ffn=dict(kind="queens", placement=0)),
    "queens_random": dict(ffn="queens"),
    "local_late": dict(ffn=[None, None] + ["local"] * 4),
    "arms_four_states": dict(ffn=[_moved] * 2 + ["local"] * 4),
    "matrix_late": dict(ffn=_early(None)),
    "gelu_late": dict(ffn=[None, None] + _narrow_gelu),
    "gain": dict(ffn=ffn),
    "transformer_three_values": dict(_transformer, weight_bits=1.58),
    "transformer_one_bit": dict(_transformer, weight_bits=1),
    "matrix_late_three_values": dict(ffn=_early(None), weight_bits=1.58),
    "matrix_late_one_bit": dict(ffn=_early(None), weight_bits=1),
}
