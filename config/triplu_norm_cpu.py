"""triplu_norm.py's question, at a size that a CPU can carry: does normalising help at a high
learning rate?

Reported: the normalised branch has the best validation bits per byte, but final scores degrade. As
in triplu_norm.py, the high learning rate is ten times the low one.
Cost: 9 runs of triplu_bpe_cpu.py's size.
"""

base = "triplu_bpe_cpu.py"

ffn = dict(kind="triplu", hidden=216, norm=True, alpha=1)
learning_rate = 3e-3

arms = {
    "swiglu": dict(ffn=dict(kind="swiglu", hidden=288)),
    "triplu": dict(ffn=dict(kind="triplu", hidden=216, learn_alpha=True)),
    "triplu_normed": dict(ffn=ffn),
}
