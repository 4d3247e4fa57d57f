"""Is it enough for each cell to mix with its six neighbours?

Reported at 2,000 steps: no; 3.259 bits per character against the transformer's 3.023.
Cost: 15 to 25 minutes a run on two CPU cores.
"""

base = "pyramid.py"
max_iters = 2000
eval_interval = 500
ffn = dict(kind="hex", start="normal", bias="after")

seeds = [1, 2, 3]
arms = {
    "transformer": dict(n_embd=184, attn_width=128, ffn="mlp"),
    "hex": dict(ffn=ffn),
    "hex_shared": dict(attn_width=128, ffn=dict(ffn, shared=True, multiplier=4)),
    "hex_normalized": dict(ffn=dict(ffn, normalize=True)),
}
