"""triplu_rates.py's question at every seed, with each layer at the learning rate that won there on
seed 1.

Seed 1 may not judge. The TriPLU paper has no such control. The rates were picked with
--block_size=64; pick again for another.
Cost: 9 runs of triplu_char.py's size.
"""

base = "triplu_char.py"

arms = {
    "swiglu": dict(ffn="swiglu", learning_rate=1e-3),
    "swiglu_scaled": dict(ffn=dict(kind="swiglu", alpha=5), learning_rate=1e-3),
    "triplu": dict(ffn="triplu", learning_rate=3e-4),
}
