import pytest
from commands import ROOT

from nanopoly.configurator import load_config, read_config_file
from nanopoly.files import load_json
from nanopoly.lab.study.report import best_arms, best_value


@pytest.mark.parametrize("layer, arm", [("triplu", "dash"), ("swiglu", "dash_swiglu")])
def test_the_dash_arms_are_what_the_stored_search_found(layer, arm):
    sizes = load_json(ROOT / "results/race_sizes/study.json")
    arms = read_config_file("race_sizes.py")["arms"]
    assert {r["arm"]: r["step"] for r in sizes["runs"]} == {a: arms[a]["max_iters"] for a in arms}
    own = [size for size in best_arms(sizes) if size.name.startswith(layer)]
    best = min(own, key=lambda size: size.best_losses("nats")[1])
    ladder = best_arms(load_json(ROOT / f"results/race_{layer}/study.json"))
    enough = next(rung for rung in ladder if max(rung.best_losses("nats").values()) <= 1.88)
    found = arms[best.name] | dict(
        ffn=dict(kind=layer, rescale=best_value(sizes["tuning"]["ffn.rescale"][best.name])),
        learning_rate=best.runs[0]["learning_rate"],
        max_iters=enough.runs[0]["step"],
    )
    assert load_config("shakespeare_char.py", arm) == load_config("shakespeare_char.py", arm, found)
