# Sourced from the repository's root: makes target/venv if need be, and puts it first on PATH.

venv=$PWD/target/venv
if ! cmp --silent scripts/requirements.txt "$venv/requirements.txt"; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check --requirement scripts/requirements.txt
  cp scripts/requirements.txt "$venv/"
fi
export PATH=$venv/bin:$PATH
