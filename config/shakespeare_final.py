"""Which layer wins once the models beat a table of counts? The rules were fixed before any run.

1. Four layers sit in the recipe of shakespeare_base.py, for its number of steps, each with the
   weights of a 4× MLP to within 2%. Each is scaled by the α rule (rescale=1).
2. That recipe was found with TriPLU, so every layer gets the same tuning, on seed 0: three learning
   rates a factor of 2 apart, widened until the best is not at an edge. Nothing else is tuned.
3. Seeds 11, 12 and 13 judge, on the validation text, after the last step. Each layer is paired with
   SwiGLU, and the 95% intervals are corrected for the 3 comparisons. No seed is dropped or added. A
   layer that diverges in any seed has lost. It beats SwiGLU only if its interval is below zero.
4. Step times come from `bench.py config/shakespeare_final.py`, on an otherwise idle CPU. The
   quicker of compiled and uncompiled counts.

Cost: about 25 runs, of 5 minutes on one CPU core.
"""

base = "shakespeare_base.py"
tune = {"learning_rate": [2.5e-3, 5e-3, 1e-2]}
corrected = True
arms = {
    "swiglu": dict(ffn=dict(kind="swiglu", rescale=1)),
    "triplu": dict(ffn=dict(kind="triplu", rescale=1)),
    "relu2": dict(ffn=dict(kind="relu2", rescale=1)),
    "triangle_heads": dict(
        ffn=dict(kind="model_shapes:Triangle", layout="wrap", heads=6, rescale=1),
        ffn_init="model",
        compile=True,
    ),
}
