"""Does the matrix-product model lose less than the transformer when trained with few-bit weights?

The n-gon article reports, for one seed and 1,000 steps, with full / three-valued / one-bit weights:
transformer 3.350 / 3.612 / 3.590, matrix products in blocks 3-6 3.220 / 3.364 / 3.361.
Cost: about 7 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 1000
eval_interval = 250
ffn = [None, None] + ["matrix"] * 4
weight_bits = 1

_transformer = dict(n_embd=184, attn_width=128, ffn="mlp")

seeds = [1, 2, 3]
arms = {
    "transformer": dict(_transformer, weight_bits=0),
    "transformer_three_values": dict(_transformer, weight_bits=1.58),
    "transformer_one_bit": dict(_transformer, weight_bits=1),
    "matrix_late": dict(ffn=ffn, weight_bits=0),
    "matrix_late_three_values": dict(ffn=ffn, weight_bits=1.58),
    "matrix_late_one_bit": dict(ffn=ffn, weight_bits=1),
}
