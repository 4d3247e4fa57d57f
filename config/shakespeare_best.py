"""Can a CPU reach the loss that nanoGPT reports from a GPU, 1.4697 on Tiny Shakespeare?

The recipe was searched for on seed 0, with TriPLU. Each other arm changes one of its parts.
Cost: about 3 minutes a run on 2 CPU cores.
"""

base = "shakespeare_base.py"
