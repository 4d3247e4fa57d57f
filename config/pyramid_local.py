"""Is it enough to multiply only the nearby third of each row and column?

The n-gon article reports, for one seed and 1,000 steps: yes. Transformer 3.350; in all blocks 3.461
against the full product's 3.482; in blocks 3-6 alone 3.255 against 3.220; with offsets 3.385 to
3.495. The article does not name its two-state offset: taking its best one, (2, 1), is our choice.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250
ffn = [None, None] + ["local"] * 4

_two = [(0, 0), (2, 1)]
_four = [(0, 0), (0, 1), (1, 0), (1, 1)]


def _early(offsets: list, move: str) -> list:
    return [dict(kind="local", offsets=offsets, move=move)] * 2 + ["local"] * 4


seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "matrix": dict(ffn="matrix"),
    "matrix_late": dict(ffn=[None, None] + ["matrix"] * 4),
    "local": dict(ffn="local"),
    "local_late": dict(ffn=ffn),
    "local_late_wide": dict(ffn=[None, None] + [dict(kind="local", reach=3)] * 4),  # ours
    "result_two_states": dict(ffn=_early(_two, "result")),
    "result_four_states": dict(ffn=_early(_four, "result")),
    "arms_two_states": dict(ffn=_early(_two, "arms")),
    "arms_four_states": dict(ffn=_early(_four, "arms")),
}
