"""Does TriPLU still lead when each layer gets its own best learning rate?

The TriPLU paper has no such control. SwiGLU with α = 5 asks whether the lead is only one of scale.
Cost: 24 runs of triplu_char.py's size.
"""

base = "triplu_char.py"

tune = {"learning_rate": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]}
arms = {
    "swiglu": dict(ffn="swiglu"),
    "swiglu_scaled": dict(ffn=dict(kind="swiglu", alpha=5)),
    "triplu": dict(ffn="triplu"),
}
