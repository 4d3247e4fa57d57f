"""Does TriPLU lead at every depth from 1 to 8?

Reported: yes, by a gap that does not move steadily with depth.
Cost: 48 runs, of half to four times triplu_char.py's size.
For one paired depth: python study.py config/triplu_depth.py --arms=swiglu_4,triplu_4
"""

base = "triplu_char.py"

arms = {
    f"{kind}_{depth}": dict(ffn=kind, n_layer=depth)
    for depth in range(1, 9)
    for kind in ("swiglu", "triplu")
}
