"""Does TriPLU's lead survive in a wider model? The rules were fixed before the first run.

1. Both layers sit in the quickstart's recipe, at the same initial scale, and train on program code.
   Attention heads keep their size of 48.
2. At each width, both have their learning rate tuned on seed 0 and validation text. The list is
   widened while a layer's best value is at its edge.
3. Seeds 1 to 5 judge, on heldout text, after the last step. No seed is added or dropped, and a
   layer that diverges in any seed has lost.
4. A layer wins at a width only if the 95% interval of the paired differences excludes zero, after
   correcting for the four widths.

Cost: about 70 runs. At width 384, each takes about 10 minutes on one CPU core.
"""

base = "quickstart.py"
dataset = "python_source"
eval_interval = 10_000  # so only at the end

across = {str(width): dict(n_embd=width, n_head=width // 48) for width in (48, 96, 192, 384)}
seeds = [1, 2, 3, 4, 5]
split = "heldout"
corrected = True
