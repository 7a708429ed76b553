# On a tag such as v0.1.0: the image goes to this repository's own package registry, and the wheel
# and the chart to a release.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

jobs:
  check:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: The tag names this version
        run: |
          version=$(python -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but pyproject.toml says $version." >&2
            exit 1
          fi
      - name: The chart and the lock are not stale, and the wheel runs
        run: |
          make .venv/.dev
          .venv/bin/pytest tests/tools
          make check-image

  publish:
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - name: Build
        run: |
          # A registry takes only lower-case names.
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          echo "IMAGE=$image" >> "$GITHUB_ENV"
          python -m pip install --require-hashes --requirement requirements/build.txt
          python -m pip wheel --no-deps --no-build-isolation --wheel-dir dist .
          helm package manifests/chart --destination dist
          # GH200 and GB200 nodes are arm64.
          for arch in amd64 arm64; do
            docker build --tag "$image-$arch" --platform "linux/$arch" --pull --provenance=false \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
            docker run --rm --read-only --platform "linux/$arch" "$image-$arch" geometries
          done
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker push "$IMAGE-amd64"
          docker push "$IMAGE-arm64"
          docker buildx imagetools create --tag "$IMAGE" "$IMAGE-amd64" "$IMAGE-arm64"
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes "Image: \`$IMAGE\`"
