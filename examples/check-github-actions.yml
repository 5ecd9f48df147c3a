# Copy to .github/workflows/. The results appear in the run's summary.
name: Check a GPU host

on:
  workflow_dispatch:
    inputs:
      runner:
        description: The label of the new host's runner
        required: true

permissions:
  contents: read

jobs:
  check:
    runs-on: [self-hosted, "${{ inputs.runner }}"]
    timeout-minutes: 20
    steps:
      - name: Install
        env:
          SOURCE: ${{ vars.STALLWATCH_URL }} # a repository variable: the URL of a wheel, or a git+https one
        run: |
          python3 -m venv "$RUNNER_TEMP/stallwatch"
          "$RUNNER_TEMP/stallwatch/bin/pip" install "stallwatch[engine] @ $SOURCE"
      - name: Check
        run: >
          "$RUNNER_TEMP/stallwatch/bin/stallwatch" check
          --expect-gpus 8 --min-bandwidth 50 --timeout 600
          --report-dir check --junit check/junit.xml
      - name: Keep the report, the bundle and the verified settings
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: stallwatch-check
          path: check/
