# Builds what a release consists of, and tests each file as a user would install it. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y git python3-pip
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev wheel
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: ls "dist/cuev-${GITHUB_REF_NAME#v}"-*.whl
      - run: sudo apt-get update && sudo apt-get install -y debootstrap debian-archive-keyring
      - run: sudo env "PATH=$PATH" bash tests/install/old_system.sh wheel bullseye 3.10 3.15
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  deb:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: ./dev deb
      - run: sudo apt-get update && sudo apt-get install -y debootstrap
      - run: sudo bash tests/install/old_system.sh deb noble
      - uses: actions/upload-artifact@v4
        with:
          name: deb
          path: dist/*.deb
