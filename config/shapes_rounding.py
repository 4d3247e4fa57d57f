"""Which of the tiny models tolerate rounding after training? The n-gon article scales by the
largest weight.

Reported at 3 bits: SwiGLU loses slightly less than the triangle and the cube. After the study:
    python probe.py round --bits=3 --clip=max --out_dir out/shapes_rounding/*-seed?
Cost: 12 runs of shapes.py's size.
"""

base = "shapes.py"

arms = {kind: dict(ffn=kind) for kind in ("swiglu", "triangle", "cube", "hexconv")}
