"""Which size is quickest to 1.88 nats on Tiny Shakespeare, for TriPLU and for SwiGLU?

Each arm gets as many steps as took the time of the first arm's 200, by bench.py on 2 cores of a
Zen 4. Each layer's best size is its `dash` arm in shakespeare_char.py, which then ran with a
growing --max_iters, until seeds 1, 2 and 3 all reached 1.88.
Cost: about 15 minutes on 2 CPU cores.
"""

base = "shakespeare_char.py"
_KEYS = "n_layer", "n_embd", "block_size", "batch_size"
_STEPS = {  # of SwiGLU and of TriPLU
    (2, 64, 64, 16): (200, 219),
    (2, 64, 32, 32): (213, 234),
    (2, 48, 32, 32): (272, 296),
    (1, 64, 32, 32): (380, 384),
    (1, 96, 32, 32): (254, 264),
    (1, 64, 32, 64): (219, 229),
}

seeds = [1]
tune = {"learning_rate": [7e-3, 1.4e-2, 2.8e-2], "ffn.rescale": [0.5, 1, 2]}
arms = {
    "_".join(map(str, [layer, *size])): dict(
        zip(_KEYS, size), ffn=dict(kind=layer, rescale=1), max_iters=steps[n]
    )
    for n, layer in enumerate(["swiglu", "triplu"])
    for size, steps in _STEPS.items()
}
