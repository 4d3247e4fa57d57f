"""Do other ways to multiply do as well as the direct product?

Reported: all are weaker and harder to optimise. The TriPLU paper names them without defining them,
so each arm is our reading. The attention-side product adds n_embd² weights to a SwiGLU block.
Cost: 15 runs of triplu_char.py's size.
"""

base = "triplu_char.py"

ffn = "power"
arms = {
    "triplu": dict(ffn="triplu"),
    "log_power": dict(ffn=dict(kind="power", form="log")),
    "hard_sign": dict(ffn=dict(kind="power", form="hard_sign")),
    "integer_power": dict(ffn=dict(kind="power", form="integer")),
    "attention_product": dict(ffn="swiglu", attn_product=True),
}
