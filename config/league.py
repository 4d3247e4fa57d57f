"""Which layer wins, when all get the same chance? The rules were fixed before the first run.

1. Every entrant sits in the quickstart's transformer and recipe, for 700 steps of TinyStories'
   characters, at the size whose weights come nearest to those of a 4× MLP.
2. Every entrant is scaled by the α rule (rescale=1), and gets the same tuning, on seed 0 and
   validation text: three learning rates a factor of 2 apart, widened until the best is not at an
   edge; then, at that learning rate, half and twice the α rule's scale.
3. Seeds 1 to 8 judge, on heldout text, after the last step. Each entrant is paired with SwiGLU, and
   the 95% intervals are corrected for the 13 comparisons (Bonferroni). No seed is dropped or added.
   An entrant that diverges in any seed has lost. The winner has the lowest mean loss.
4. Equal seconds. Each entrant's step is timed on an otherwise idle CPU, compiled and uncompiled;
   the quicker counts, without the time to compile. Each then runs a whole schedule of as many steps
   as fit SwiGLU's 700, with its learning rate and scale from rule 2, and is judged on seeds 1 to 5.
5. SwiGLU and the best five others by rule 3 go on to half and twice the width, to 2,800 steps
   (under three passes over the text), and to Byte-BPE on WikiText-2; with a GPU, also to width 384
   and to the TriPLU paper's Byte-BPE size. Attention heads keep their size of 48 (the paper's are
   64), and a shape's heads their side of about 32. Each entrant keeps its scale, has its learning
   rate tuned again as in rule 2, and is judged as in rule 3, on seeds 1 to 5.

`python study.py config/league.py` runs rules 1 to 3, and `make league` all five.
Cost of rules 1 to 3: about 200 runs, of a minute or so on one CPU core.
"""

base = "quickstart.py"
dataset = "tinystories"
eval_interval = 10_000  # so only at the end
dtype = "float32"


def entrants(width: int) -> dict[str, dict]:
    """Each entrant's `ffn`. The sizes that are left out come within 2% by default."""
    sizes, budget = range(1, 200), 8 * width**2
    cube = min(sizes, key=lambda n: abs(4 * width * n + n**3 - budget))
    hexagon = min(sizes, key=lambda r: abs(width * (18 * r * r + 12 * r + 3) - budget))
    square = min(sizes, key=lambda n: abs(2 * width * n * n - budget))
    return {
        "swiglu": dict(kind="swiglu"),
        "mlp": dict(kind="mlp"),
        "relu2": dict(kind="relu2"),
        "bilinear": dict(kind="product", degree=2),
        "triplu": dict(kind="triplu"),
        "gated_triple": dict(kind="gated_product"),
        "degree4": dict(kind="product", degree=4),
        "triangle": dict(kind="model_shapes:Triangle", layout="wrap"),
        "triangle_heads": dict(kind="model_shapes:Triangle", layout="wrap", heads=width // 16),
        "cube": dict(kind="model_shapes:Cube", side=cube),
        "tetrahedron_heads": dict(kind="model_shapes:Tetrahedron", heads=width // 24),
        "hexconv": dict(kind="model_shapes:HexConv", radius=hexagon),
        "matrix": dict(kind="model_pyramid:Matrix", side=square),
        "local": dict(kind="model_pyramid:Local", side=square),
    }


tune = {"learning_rate": [2.5e-3, 5e-3, 1e-2], "ffn.rescale": [0.5, 1, 2]}
seeds = [1, 2, 3, 4, 5, 6, 7, 8]
split = "heldout"
corrected = True
arms = {
    name: dict(ffn=ffn | dict(rescale=1), ffn_init="model") for name, ffn in entrants(96).items()
}
