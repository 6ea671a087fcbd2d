#!/usr/bin/env bash
# One step of a release, from the root of a checkout: release.sh STEP [OPTIONS FOR ITS TOOL]
# TAG is the release's tag. REGISTRY is HOST/PATH: the image goes to $REGISTRY/epp, the chart to $REGISTRY/charts/epp.
set -euo pipefail

fail() {
  echo "release: $*" >&2
  exit 1
}

[[ ${TAG:-} =~ ^v[0-9]+\.[0-9]+\.[0-9]+$ ]] || fail "the tag '${TAG:-}' is not of the form v1.2.3"
[[ ${REGISTRY:-} =~ ^[a-z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*$ ]] ||
  fail "set the repository variable REGISTRY to HOST/PATH, in lower case; it is '${REGISTRY:-}'"
version=${TAG#v}
image=$REGISTRY/epp:$version
step=${1:-}
shift || true
mkdir -p dist

case $step in
  check)
    grep -qxF "__version__ = \"$version\"" src/epp/__init__.py || fail "set __version__ to $version in src/epp/__init__.py"
    for key in version appVersion; do
      grep -qxF "$key: $version" charts/epp/Chart.yaml || fail "set $key to $version in charts/epp/Chart.yaml"
    done
    awk -v version="$version" '/^## / { inside = $2 == version; next } inside' CHANGELOG.md >dist/notes.md
    grep -q . dist/notes.md || fail "CHANGELOG.md has nothing under '## $version'"
    ;;
  wheel)
    .venv/bin/python -m hatchling build --target wheel --directory dist
    ;;
  chart)
    # The packaged chart knows where its image is, so that an install needs no image values.
    copy=$(mktemp -d)
    trap 'rm -r "$copy"' EXIT
    cp -R charts/epp "$copy"
    printf 'annotations:\n  imageRegistry: "%s"\n' "$REGISTRY" >>"$copy/epp/Chart.yaml"
    helm package "$copy/epp" --destination dist
    ;;
  image)
    buildah build --platform "${PLATFORMS:-linux/amd64,linux/arm64}" --manifest "$image" \
      --label "org.opencontainers.image.version=$version" \
      --label "org.opencontainers.image.revision=$(git rev-parse HEAD)" "$@" .
    ;;
  push-image)
    buildah manifest push --all "$@" "$image" "docker://$image"
    ;;
  push-chart)
    helm push "$@" "dist/epp-$version.tgz" "oci://$REGISTRY/charts"
    ;;
  *)
    fail "'$step' is not a step; choose check, wheel, chart, image, push-image or push-chart"
    ;;
esac
