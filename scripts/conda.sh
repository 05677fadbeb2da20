# shellcheck shell=bash

conda_program() { command -v micromamba || command -v mamba || command -v conda; }

# Usage: conda_install FOLDER PACKAGE... It does nothing if the folder already has just these.
conda_install() {
  local folder=$1 program
  shift
  [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]] || return 0
  program=$(conda_program) || { echo "Install micromamba, mamba or conda, which is needed for: $*" >&2 && return 1; }
  rm -rf "$folder"
  "$program" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$folder/installed"
}
