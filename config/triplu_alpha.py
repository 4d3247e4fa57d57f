"""How much does TriPLU's α matter, at a constant learning rate?

Reported: a fixed scale narrows the gap at a high learning rate; the TriPLU paper sweeps the
learning rate with α = 1, and screened other values that it does not list. These are ours. The
default at this width is 13.
Cost: 30 runs of triplu_bpe_cpu.py's size.
"""

base = "triplu_bpe_cpu.py"

arms = {
    f"alpha_{alpha}_at_{rate}": dict(
        ffn=dict(kind="triplu", hidden=216, alpha=alpha), learning_rate=rate
    )
    for rate in (3e-4, 3e-3)
    for alpha in (13, 1, 4, 40, 130)
}
