"""The centre of a hexagonal convolution collects the most products. Does that help or hurt?

Reported: 3.324 bits per character as it is, 3.330 and 3.392 with the centre scaled by fan-in^-1/2
and fan-in^-1, and 3.289 wrapped. The open layer's outer rings were cheap to trim. The n-gon article
proposes ring dropout to sharpen that, and did not run it; the learning rate here is ours.
Cost: about 2 minutes a run on two CPU cores.
"""

base = "shapes.py"
ffn = dict(kind="hexconv", ring_dropout=0.25)

seeds = [1, 2, 3]
arms = {
    "hexconv": dict(ffn="hexconv"),
    "ring_dropout": dict(ffn=ffn),
    "fan_in_half": dict(ffn=dict(kind="hexconv", fan_in_power=0.5)),
    "fan_in_one": dict(ffn=dict(kind="hexconv", fan_in_power=1.0)),
    "wrap": dict(ffn=dict(kind="hexconv", wrap=True)),
}
