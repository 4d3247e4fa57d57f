"""The figure of config/pyramid_map.py on two texts: which findings depend on the text?"""

from matplotlib.figure import Figure

from nanopoly.lab.study.plots import COLOURS, tidy
from scripts.evidence import ARTICLE_NOISE, RESULTS, STORIES, Study

# Each group's heading, and its arms with their names.
_GROUPS = {
    "Matrix products in blocks 3–6, and in blocks 1–2:": {
        "matrix": "matrix products",
        "offset": "matrix products with offsets",
        "staircase": "staircases",
        "gain": "matrix products behind a gain",
        "matrix_late": "no FFN",
    },
    "No FFN in blocks 1–2, and in blocks 3–6:": {
        "local_late": "local products",
        "gelu_late": "GELU layers",
    },
    "In every block:": {
        "queens_fixed": "fixed queens",
        "triangle_wrap": "wrapped triangles",
        "triangle_open": "open triangles",
        "square": "squares",
    },
}


def figure() -> Figure:
    code = Study(RESULTS / "pyramid_map")
    stories = Study(STORIES / "pyramid_map")
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    labels: list[str] = []
    for heading, arms in _GROUPS.items():
        labels.append(heading)
        for arm, name in arms.items():
            row = len(labels)
            labels.append(name)
            gaps = [(study[arm] - study["transformer"]).by_seed[1] for study in (code, stories)]
            axes.plot(gaps, [row, row], color="0.75", zorder=1)
            (on_code,) = axes.plot(gaps[0], row, "o", color=COLOURS[1], markersize=8)
            (on_stories,) = axes.plot(gaps[1], row, "s", color=COLOURS[5], markersize=6)

    axes.axvline(0, color="0.2", linewidth=1, zorder=1)
    noise = axes.axvspan(-ARTICLE_NOISE, ARTICLE_NOISE, color="0.92", zorder=0)
    axes.set_yticks(range(len(labels)), labels)
    for label in axes.get_yticklabels():
        if label.get_text() in _GROUPS:
            label.set_fontweight("bold")
    axes.set_ylim(len(labels) - 0.5, -0.5)
    tidy(axes, "The pyramid's loss minus the transformer's, in bits per character", "")
    axes.tick_params(axis="y", length=0)
    axes.yaxis.grid(False)
    names = ["program code", "children's stories", "within noise"]
    figure.legend([on_code, on_stories, noise], names, loc="outside upper right", ncols=3)
    return figure
