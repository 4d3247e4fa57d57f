"""The best recipe that we have found for Tiny Shakespeare, in about 2 minutes on 2 CPU cores.

It is the base recipe with two more settings, which let it reach the same loss in fewer and cheaper
steps. Nothing was chosen on these seeds. For times, run the study with --solo.
"""

base = "shakespeare_base.py"
short_windows = 0.7
muon_in_parts = True
max_iters = 1400

seeds = [41, 42, 43, 44, 45]
arms = {
    "best": {},
    "base": dict(short_windows=0, muon_in_parts=False, max_iters=1600),
    "whole_matrices": dict(muon_in_parts=False),
    "swiglu": dict(ffn=dict(kind="swiglu", rescale=1)),
}
