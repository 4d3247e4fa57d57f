"""Does normalising the product save TriPLU at a high, constant learning rate?

Reported: at 1e-3 the normalised branch has the best validation bits per byte, but every arm's final
score degrades. The lower learning rates and the form of the normalisation are ours.
Cost: 36 runs of triplu_bpe.py's size.
"""

base = "triplu_bpe.py"

ffn = dict(kind="triplu", hidden=576, norm=True, alpha=1)
learning_rate = 1e-3

_layers = {
    "swiglu": dict(kind="swiglu", hidden=768),
    "triplu": dict(kind="triplu", hidden=576, alpha=5.0, learn_alpha=True),
    "triplu_alpha1": dict(kind="triplu", hidden=576, alpha=1),
    "triplu_normed": ffn,
}
arms = {
    f"{name}_at_{rate}": dict(ffn=layer, learning_rate=rate)
    for rate in (1e-3, 3e-4, 1e-4)
    for name, layer in _layers.items()
}
