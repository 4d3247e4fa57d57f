import shutil

from commands import ROOT, python


def test_the_installed_package_works_from_any_folder(tmp_path):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    skipped = shutil.ignore_patterns(".*", "data", "out", "build", "*.egg-info", "results")
    shutil.copytree(ROOT, source, ignore=skipped)
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-compile")
    python("-m", "pip", "install", *offline, "--target", site, source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "nanopoly"}

    elsewhere.mkdir()
    there = dict(cwd=elsewhere, env={"PYTHONPATH": str(site)})
    short = ("--max_iters=2", "--eval_tokens=99", "--plot=false")
    python(site / "bin/nanopoly", "train", "config/quickstart.py", *short, **there)
    assert (
        python(site / "bin/nanopoly", "sample", "--start=Hi", "--max_new_tokens=3", **there)[:2]
        == "Hi"
    )
    imports = "from nanopoly.model_triplu import GPT; print(GPT.__module__)"
    assert python("-c", imports, **there) == "nanopoly.model_triplu\n"
