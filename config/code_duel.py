"""Does TriPLU beat SwiGLU on text that chose nothing? The rules were fixed before the first run.

1. The layers sit in the recipe of shakespeare_base.py, with the same number of weights, and train
   on program code. No part of that recipe was chosen on this text.
2. All get the same tuning, on seed 0 and validation text: first the learning rate, at rescale=1,
   then the weight decay, and then the initial scale. A list is widened while a layer's best value
   is at its edge.
3. Seeds 1 to 10 judge, on heldout text, after the last step. No seed is added or dropped, and a
   layer that diverges in any seed has lost.
4. A layer beats SwiGLU only if the 95% interval of the paired differences excludes zero, after
   correcting for the two comparisons.

Cost: about 55 runs, of 4 minutes on one CPU core.
"""

base = "shakespeare_base.py"
dataset = "python_source"
target_loss = None  # the base's is a loss on Shakespeare

tune = {
    "learning_rate": [2.5e-3, 5e-3, 1e-2],
    "weight_decay": [0.25, 0.5, 1.0],
    "ffn.rescale": [0.5, 1, 2],
}
seeds = list(range(1, 11))
split = "heldout"
corrected = True
arms = {kind: dict(ffn=dict(kind=kind, rescale=1)) for kind in ("swiglu", "triplu", "relu2")}
