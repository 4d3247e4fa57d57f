"""Are a tenth of a matrix product's multiplications enough, or a hundredth?

The n-gon article reports, for one seed and 1,000 steps: transformer 3.350, full product 3.482. A
fixed mask gave 3.518 on one side and 3.564 on both; a mask drawn anew at every step gave 3.908 and
3.755.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250
ffn = dict(kind="queens", sides=1, placement=0)

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "matrix": dict(ffn="matrix"),
    "one_side_fixed": dict(ffn=ffn),
    "two_sides_fixed": dict(ffn=dict(kind="queens", sides=2, placement=0)),
    "one_side_random": dict(ffn=dict(kind="queens", sides=1)),
    "two_sides_random": dict(ffn=dict(kind="queens", sides=2)),
}
