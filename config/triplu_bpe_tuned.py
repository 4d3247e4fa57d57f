"""Does TriPLU lead with word pieces (Byte-BPE) and AdamW, when both layers are tuned alike?

The TriPLU paper has no such control. The rules were fixed before the first run. They are those of
shakespeare_duel.py, in the setting of triplu_bpe_cpu.py, with five judging seeds and heldout text.
The list of scales began as 0.5, 1 and 2, and was widened by those rules.
Cost: 36 runs, of 2 minutes on one CPU core.
"""

base = "triplu_bpe_cpu.py"
dtype = "float32"
_scales = [1 / 512, 1 / 256, 1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2]
tune = {"learning_rate": [5e-4, 1e-3, 2e-3], "ffn.rescale": _scales}
seeds = [101, 102, 103, 104, 105]
split = "heldout"
arms = {
    "swiglu": dict(ffn=dict(kind="swiglu", hidden=288, rescale=1)),
    "triplu": dict(ffn=dict(kind="triplu", hidden=216, learn_alpha=True, rescale=1)),
}
