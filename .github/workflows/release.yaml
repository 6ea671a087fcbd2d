# Pushing a tag such as v1.2.3 publishes the image, the chart and the wheel. docs/releasing.md has the set-up.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}

env:
  TAG: ${{ github.ref_name }}
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: .github/release/release.sh check
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the build tools, and an emulator for arm64
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq buildah qemu-user-static
          make .venv/dev

      # Everything is built before anything is published.
      - run: .github/release/release.sh check
      - run: .github/release/release.sh wheel
      - run: .github/release/release.sh chart
      - run: .github/release/release.sh image

      - name: Log in to the registry
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          printenv PASSWORD | buildah login --username "$USERNAME" --password-stdin "${REGISTRY%%/*}"
          printenv PASSWORD | helm registry login --username "$USERNAME" --password-stdin "${REGISTRY%%/*}"
      - run: .github/release/release.sh push-image
      - run: .github/release/release.sh push-chart
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$TAG" --verify-tag --title "$TAG" --notes-file dist/notes.md dist/*.whl dist/*.tgz
