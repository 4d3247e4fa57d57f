"""What do the probes show inside trained pyramids? One arm for each question, as in pyramid_map.py.

Reported: the hexagon trails the transformer by 0.20, and its hidden state's outer ring is cheap to
trim. The triangle's long lines matter most, and it tolerates noise better than the transformer. A
local product with offsets ends up ignoring its early layers. After the study, for each probe:
    python probe.py trim --eval_tokens=20000 --out_dir out/pyramid_probes/*-seed1
Cost: 9 runs of pyramid_map.py's size.
"""

base = "pyramid_map.py"
eval_tokens = 50_000
compile = True

_two_of_three = [(1.5, 1.5, 0), (0, 1.5, 1.5), (1.5, 0, 1.5)]
_moved = dict(kind="local", offsets=[(0, 0), (0, 1), (1, 0), (1, 1)], move="arms")
_narrow_gelu = [dict(kind="mlp", hidden=side**2) for side in (11, 11, 13, 13)]

arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "hex": dict(ffn=dict(kind="hex", start="normal", bias="after")),
    "triangle_open": dict(ffn="triangle"),
    "triangle_2of3": dict(ffn=dict(kind="triangle", layout="wrap", strengths=_two_of_three)),
    "matrix_late": dict(ffn=[None, None] + ["matrix"] * 4),
    "gelu_late": dict(ffn=[None, None] + _narrow_gelu),
    "local": dict(ffn="local"),
    "local_late": dict(ffn=[None, None] + ["local"] * 4),
    "arms_four_states": dict(ffn=[_moved] * 2 + ["local"] * 4),
}
