"""Does TriPLU beat SwiGLU where the models are good? The rules were fixed before the first run.

1. Both layers sit in the recipe of shakespeare_base.py, with the same number of weights.
2. Both get the same tuning, on seed 0. First comes the learning rate, at rescale=1, and then the
   initial scale, at the best learning rate. The values in each list are a factor of 2 apart, and a
   list is widened until neither layer's best value is at an edge.
3. The 24 seeds from 101 to 124 judge, on the validation text, after the last step. No earlier run
   used them. Both runs of a seed are made on one machine, with one thread each. No seed is added
   or dropped, and a layer that diverges in any seed has lost.
4. A layer wins only if the 95% interval of the paired differences excludes zero. Otherwise the
   layers tie, to within that interval.

Cost: about 60 runs, of 5 minutes on one CPU core.
"""

base = "shakespeare_base.py"
tune = {"learning_rate": [2.5e-3, 5e-3, 1e-2], "ffn.rescale": [0.5, 1, 2]}
seeds = list(range(101, 125))
arms = {
    "swiglu": dict(ffn=dict(kind="swiglu", rescale=1)),
    "triplu": dict(ffn=dict(kind="triplu", rescale=1)),
}
