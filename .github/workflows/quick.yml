name: quick
on: [push, pull_request]
permissions:
  contents: read
jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install -r requirements-dev.txt
      # The hosted Macs have no working GPU.
      - run: python train.py config/quickstart.py --device=cpu
      - run: python sample.py --out_dir=out/quickstart --start="The class" --device=cpu
      - run: python -m pytest -n auto -m "not slow"
