#!/usr/bin/env bash
# The last commit as a new user gets it: installed by uv from a git URL, with the newest Python and libraries.
# Usage: newest.sh FOLDER [PYTHON]. PYTHON is an interpreter's path, or a version for uv to fetch.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
python=${2:-3}
mkdir -p "$1"
cd "$1"
rm -rf tools env clone project

python3 -m venv tools
tools/bin/python -m pip install --quiet uv
tools/bin/uv venv --quiet --seed --python "$python" env
git clone --quiet "$repo" clone
url="git+file://$PWD/clone"
wanted=("trainrig[examples,testing] @ $url")
for plugin in clone/plugins/*; do wanted+=("$url#subdirectory=${plugin#clone/}"); done
while read -r library; do wanted+=("$library"); done < <(grep -v '^[-#]' clone/requirements-dev.txt)
tools/bin/uv pip install --quiet --compile-bytecode --python env "${wanted[@]}"
tools/bin/uv pip install --quiet --compile-bytecode --python env onnx onnxruntime onnxscript 2>/dev/null ||
    echo "The ONNX tests are skipped: its packages cannot be installed for this Python."
export PATH=$PWD/env/bin:$PATH
python -V
tools/bin/uv pip freeze --quiet --python env | grep -E '^(torch|lightning|numpy)=='

# The README's commands. With nothing wrong, stderr has only the line that names the checkpoint under test.
mkdir project
for command in "init my-project" "train my-project/config.yaml max_epochs=10" "test runs/digits" "verify my-project/config.yaml"; do
    (cd project && engine $command) 2>>project/stderr || echo "engine $command exited with $?" >>project/stderr
done
sed -i '/^Using .*\.ckpt$/d' project/stderr
cat project/stderr >&2

(cd clone && python -m pytest -q -n auto --maxprocesses 4)
test ! -s project/stderr
