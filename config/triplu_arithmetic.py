"""Do products help with sums and products of numbers?

Reported: degree 4 has the lowest loss and the best exact match, then TriPLU. The task is ours,
since the TriPLU paper does not define it. For exact match: python probe.py arithmetic --out_dir=DIR
Cost: 12 runs of half triplu_char.py's size.
"""

base = "triplu_char.py"

dataset = "arithmetic_lite"
block_size = 64
target_loss = 1.2
