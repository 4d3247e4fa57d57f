"""triplu_bpe_cpu.py, on the first megabyte of WikiText-2.

Reported: TriPLU lowers validation and heldout bits per byte here too.
Cost: as triplu_bpe_cpu.py.
"""

base = "triplu_bpe_cpu.py"

dataset = "wikitext2_1mb"
