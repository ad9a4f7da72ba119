#!/usr/bin/env bash
# Everything that needs a GPU, in under ten minutes: the tests, the speed table, the paper's recipe.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest tests/test_{layers,soundness,contract,attacks,certified,pretrained,paired,video,leaking}.py
python benchmarks/speed.py scoring training --device cuda
python -m principals bench headline --preset paper --classes 1,4 --workers 4 --out runs/paper
