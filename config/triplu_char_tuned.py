"""Does TriPLU lead with characters and AdamW, when both layers are tuned alike?

The TriPLU paper has no such control. The rules were fixed before the first run. They are those of
shakespeare_duel.py, in the setting of triplu_char.py, with five judging seeds and heldout text.
Cost: 20 runs, of 6 minutes on one CPU core.
"""

base = "triplu_char.py"
block_size = 64
eval_interval = 1000
dtype = "float32"
compile = True
tune = {"learning_rate": [2.5e-4, 5e-4, 1e-3], "ffn.rescale": [0.5, 1, 2]}
seeds = [101, 102, 103, 104, 105]
split = "heldout"
arms = {
    "swiglu": dict(ffn=dict(kind="swiglu", rescale=1)),
    "triplu": dict(ffn=dict(kind="triplu", rescale=1)),
}
