"""Does it matter that TriPLU has no gate?

Reported: the scaled gated product beats SwiGLU, and TriPLU is best by less than the seed noise. The
TriPLU paper does not define `triple_swiglu`; this is our reading.
Cost: 12 runs of triplu_char.py's size.
"""

base = "triplu_char.py"

ffn = "gated_product"
arms = {
    "swiglu": dict(ffn="swiglu"),
    "triple_swiglu": dict(ffn=dict(kind="gated_product", alpha=1)),
    "triple_swiglu_scaled": dict(ffn="gated_product"),
    "triplu": dict(ffn="triplu"),
}
