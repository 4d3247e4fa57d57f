"""Does the narrow model of pyramid.py lead by its matrix product, or by having no early FFNs?

Ours: the control has MLPs in the same four blocks.
Cost: 9 runs of pyramid.py's size.
"""

base = "pyramid.py"
n_embd = 184
attn_width = 128

arms = {
    "transformer": dict(ffn="mlp"),
    "mlp_narrow": dict(ffn=[None, None] + ["mlp"] * 4),
    "matrix_narrow": dict(ffn=[None, None] + ["matrix"] * 4),
}
