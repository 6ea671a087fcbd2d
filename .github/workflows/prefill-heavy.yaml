# Benchmarks one commit's picker against the default branch's. docs/releasing.md says who may start it.
#
# The commit under test is checked out only in `build`, and afterwards exists only as an image. Every script,
# the chart and the harness come from the default branch. No job uses the Actions cache.
name: prefill-heavy

on:
  issue_comment:
    types: [created]
  workflow_dispatch:
    inputs:
      commit:
        description: The commit to benchmark, all 40 digits. Empty means the default branch.
        type: string
        required: false

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  authorise:
    # Only saves a runner. The script decides.
    if: >-
      github.event_name == 'workflow_dispatch' ||
      (github.event.issue.pull_request && startsWith(github.event.comment.body, '/run-prefill-heavy'))
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: read
    outputs:
      commit: ${{ steps.decide.outputs.commit }}
      pull_request: ${{ steps.decide.outputs.pull_request }}
      refusal: ${{ steps.decide.outputs.refusal }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.repository.default_branch }}
          persist-credentials: false
      - id: decide
        run: python3 .github/prefill-heavy/authorise.py
        env:
          GITHUB_TOKEN: ${{ github.token }}

  build:
    needs: authorise
    if: needs.authorise.outputs.commit != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ needs.authorise.outputs.commit }}
          persist-credentials: false
      - run: docker build --tag epp:candidate . && docker save --output "$RUNNER_TEMP/candidate.tar" epp:candidate
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: ${{ runner.temp }}/candidate.tar
          retention-days: 3

  simulated:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          name: image
          path: ${{ runner.temp }}
      # The baseline is built first and run by its digest, so no tag in the archive can stand in for it.
      - run: docker build --iidfile "$RUNNER_TEMP/baseline.id" . && docker load --input "$RUNNER_TEMP/candidate.tar"
      - name: Benchmark
        run: |
          run="docker run --rm --network host --cap-drop ALL --label prefill-heavy"
          baseline=$(cat "$RUNNER_TEMP/baseline.id")
          make bench-prefill-heavy ARGS="--candidate '$run epp:candidate' --baseline '$run $baseline'"
      - name: Clean up
        if: always()
        run: docker ps --quiet --filter label=prefill-heavy | xargs --no-run-if-empty docker rm --force
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-simulated
          path: reports/prefill-heavy

  gpu:
    # An environment's secrets can be seen only from inside it, so the job starts and then looks.
    needs: [build, simulated]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    environment: gpu-benchmark
    concurrency: gpu-benchmark
    permissions:
      contents: read
    env:
      HAS_CLUSTER: ${{ secrets.BENCH_KUBECONFIG != '' }}
      NAMESPACE: epp-prefill-heavy-${{ github.run_id }}-${{ github.run_attempt }}
      IMAGE_REPOSITORY: ${{ vars.BENCH_IMAGE_REPOSITORY }}
    outputs:
      ran: ${{ steps.begin.outputs.ran }}
    steps:
      - id: begin
        run: echo "ran=$HAS_CLUSTER" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@v5
        if: env.HAS_CLUSTER == 'true'
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        if: env.HAS_CLUSTER == 'true'
        with:
          name: image
          path: ${{ runner.temp }}
      - name: Push the images
        if: env.HAS_CLUSTER == 'true'
        timeout-minutes: 15
        run: .github/prefill-heavy/cluster.sh push "$RUNNER_TEMP/candidate.tar"
        env:
          REGISTRY_USER: ${{ secrets.BENCH_REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.BENCH_REGISTRY_PASSWORD }}
      - name: Deploy and benchmark
        if: env.HAS_CLUSTER == 'true'
        timeout-minutes: 60
        run: |
          .github/prefill-heavy/cluster.sh deploy
          .github/prefill-heavy/cluster.sh bench
        env:
          KUBECONFIG_TEXT: ${{ secrets.BENCH_KUBECONFIG }}
      - name: Collect the logs and clean up
        if: always() && env.HAS_CLUSTER == 'true'
        run: .github/prefill-heavy/cluster.sh clean
        env:
          KUBECONFIG_TEXT: ${{ secrets.BENCH_KUBECONFIG }}
      - name: Judge the results
        if: env.HAS_CLUSTER == 'true'
        run: make bench-prefill-heavy ARGS="--results reports/prefill-heavy/results.json"
      - uses: actions/upload-artifact@v4
        if: always() && env.HAS_CLUSTER == 'true'
        with:
          name: report-gpu
          path: reports/prefill-heavy

  report:
    needs: [authorise, build, simulated, gpu]
    if: always() && (needs.authorise.outputs.commit != '' || needs.authorise.outputs.pull_request != '')
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        continue-on-error: true
        with:
          name: report-simulated
          path: ${{ runner.temp }}/reports/simulated
      - uses: actions/download-artifact@v5
        if: needs.gpu.outputs.ran == 'true'
        continue-on-error: true
        with:
          name: report-gpu
          path: ${{ runner.temp }}/reports/gpu
      - run: python3 .github/prefill-heavy/summarise.py "$RUNNER_TEMP/reports" | tee summary.md >> "$GITHUB_STEP_SUMMARY"
        env:
          NEEDS: ${{ toJSON(needs) }}
      - if: needs.authorise.outputs.pull_request != ''
        run: gh pr comment "$PULL_REQUEST" --repo "$GITHUB_REPOSITORY" --body-file summary.md
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ needs.authorise.outputs.pull_request }}
