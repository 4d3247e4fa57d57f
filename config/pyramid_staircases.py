"""Does it help to turn the rows and columns of the matrix product in blocks 1-2 into stairs?

The n-gon article reports, for one seed and 1,000 steps: transformer 3.350, straight 3.482, and the
stairs as noted below. The number in a name is the angle in degrees.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250


def _early(**options: object) -> list:
    return [dict(kind="staircase", **options)] * 2 + ["matrix"] * 4


_stairs = {  # reported from the edge, then through the cell
    "alternating_27": dict(run=2, rise=1, tilts=[1, -1]),  # 3.292, 3.270
    "fixed_27": dict(run=2, rise=1, tilts=[1]),  # 3.435, 3.369
    "three_states_27": dict(run=2, rise=1, tilts=[-1, 0, 1]),  # 3.388, 3.262
    "alternating_18": dict(run=3, rise=1, tilts=[1, -1]),  # 3.359, 3.332
    "fixed_18": dict(run=3, rise=1, tilts=[1]),  # 3.459, 3.402
    "alternating_34": dict(run=3, rise=2, tilts=[1, -1]),  # 3.303, 3.285
}
ffn = _early(anchor="cell", **_stairs["three_states_27"])

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "matrix": dict(ffn="matrix"),
    **{
        f"{anchor}_{name}": dict(ffn=_early(anchor=anchor, **options))
        for anchor in ("edge", "cell")
        for name, options in _stairs.items()
    },
}
