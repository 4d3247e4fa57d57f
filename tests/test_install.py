"""The installed package, from an empty folder."""

import re
import shutil
import tomllib

import pytest
from commands import ROOT, python
from packaging.requirements import Requirement

MODULES = [path.stem for path in [*ROOT.glob("*.py"), *ROOT.glob("nanopoly/[a-z]*.py")]]
MODULES.remove("minimal")  # it is for reading and copying, and is not installed


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source") / "nanopoly", tmp_path_factory.mktemp("site")
    skipped = shutil.ignore_patterns(".*", "*.bin", "downloads", "out", "build")
    shutil.copytree(ROOT, source, ignore=skipped)
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    python("-m", "pip", "install", *offline, "--target", site, source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "nanopoly"}
    return site


def code_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
def test_every_module_imports_and_trains_beside_the_users_own_files(site, tmp_path):
    for name in {*MODULES, "lab"} - {"model_triplu", "model_shapes", "model_pyramid"}:
        (tmp_path / f"{name}.py").write_text("mine = True")
    (recipe,) = (code for code in code_in("docs/training.md") if "from nanopoly" in code)
    script = f"""
import importlib, sys
before = list(sys.path)
import files as own
for name in {MODULES}:
    importlib.import_module("nanopoly." + name)
assert sys.path == before
exec({recipe.replace("200", "2")!r})
import train
assert own.mine and train.mine and type(model).__module__ == "nanopoly.model_triplu"
"""
    out = python("-c", script, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    assert len(out.partition("out/quickstart\n")[2]) > 400


@pytest.mark.slow
def test_add_your_own_ffn(site, tiny, tmp_path):
    for name, code in zip(["mine.py", "squashed.py"], code_in("docs/add_your_own_ffn.md")):
        (tmp_path / name).write_text(code, encoding="utf-8")
    (tmp_path / "files.py").write_text("WIDTHS = 8")  # a name that the package has too
    with open(tmp_path / "mine.py", "a") as file:
        file.write("from files import WIDTHS")
    there, nanopoly = dict(cwd=tmp_path, env={"PYTHONPATH": str(site)}), site / "bin/nanopoly"
    flags = [flag for flag in tiny if "learning_rate" not in flag]
    short = "--seeds=1", "--ffn_init=own", "--jobs=2", "--tune={'learning_rate': [0.02]}"
    out = python(nanopoly, "study", "squashed.py", *flags, *short, **there)
    assert re.search(r"\| squashed .* [+-]0\.\d{4} ", out) and "Tuning learning_rate" in out
    entrants = "from nanopoly.lab.study import league; print(len(league.stored()['runs']))"
    assert python("-c", entrants, **there) == "112\n"  # what --enter pairs with
    run = "--out_dir=out/squashed/squashed-seed1", "--ffn_file=mine.py"
    text = python(nanopoly, "sample", *run, "--start=the", "--max_new_tokens=3", **there)
    assert text.startswith("the") and len(text) == 7


@pytest.mark.parametrize(
    "version, platform, is_pinned",
    [
        ("3.11", "#1 SMP Debian 6.1", True),
        ("3.14", "Darwin Kernel Version 23.6.0", True),
        ("3.12", "Darwin Kernel Version 22.6.0", False),  # macOS 13
        ("3.15", "10.0.26100", False),
    ],
)
def test_torch_is_pinned_only_where_that_release_has_a_wheel(version, platform, is_pinned):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    machine = dict(python_version=version, platform_version=platform)
    asked = [Requirement(line) for line in lines if line.startswith("torch")]
    asked = [r.specifier for r in asked if not r.marker or r.marker.evaluate(machine)]
    releases = ["2.9.1", "2.10.0", "2.13.0", "2.14.1"]
    allowed = [release for release in releases if all(release in each for each in asked)]
    assert allowed == (["2.13.0"] if is_pinned else releases[1:])


def test_the_package_and_a_checkout_ask_for_the_same_libraries():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    assert project["dependencies"] == [x for x in lines if x[0] != "#" and "==" not in x]
