# Written by `evalkit init --github`. Runs the cases of every tier against the default branch.
name: evalkit-data-support-nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

concurrency:
  group: evalkit-data-support-nightly

permissions:
  contents: write # For the history, which has a branch of its own.
  issues: write

env:
  SUITE: "data/support"

jobs:
  nightly:
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false # Or the agent could read the token.

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install
        env:
          EVALKIT_SOURCE: "./"
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          export PATH="$RUNNER_TEMP/venv/bin:$PATH"

          # Install here whatever else the agent needs.
          python -m pip install --editable .

          # evalkit joins the agent's packages, and may not change the version of any.
          python -m pip list --format=freeze --exclude-editable > "$RUNNER_TEMP/versions.txt"
          if [ ! -x "$RUNNER_TEMP/venv/bin/evalkit" ]; then
            python -m pip install --constraint "$RUNNER_TEMP/versions.txt" "$EVALKIT_SOURCE"
          fi

      - name: Gate
        id: gate
        timeout-minutes: 300
        # The agent runs in this step. Add the keys it needs, but never the GitHub token.
        run: exec evalkit gate "$SUITE" --out "$RUNNER_TEMP/evalkit"

      - name: Tear down
        if: always() && steps.gate.outcome != 'skipped'
        run: evalkit teardown "$SUITE"

      - name: Keep the report and the traces
        id: upload
        if: always() && steps.gate.outcome != 'skipped'
        uses: actions/upload-artifact@v7
        with:
          name: evalkit-data-support-${{ github.run_attempt }}
          path: ${{ runner.temp }}/evalkit

      - name: Append to the history, and look for trends
        if: ${{ !cancelled() && steps.gate.outcome != 'skipped' }}
        env:
          BRANCH: evalkit-data-support-history
          GITHUB_TOKEN: ${{ github.token }}
          GIT_CONFIG_COUNT: 1
          GIT_CONFIG_KEY_0: credential.helper
          GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
        run: |
          origin=$(git remote get-url origin)
          git init --quiet --initial-branch="$BRANCH" "$RUNNER_TEMP/history"
          cd "$RUNNER_TEMP/history"
          known=$(git ls-remote "$origin" "refs/heads/$BRANCH")
          if [ -n "$known" ]; then git pull --quiet --depth=1 "$origin" "$BRANCH"; fi
          evalkit history add "$RUNNER_TEMP/evalkit" --to history.jsonl
          git add history.jsonl
          git -c user.name=evalkit -c user.email=evalkit@localhost commit --quiet --allow-empty -m "Add run $GITHUB_RUN_ID"
          git push --quiet "$origin" "$BRANCH"
          evalkit github trends history.jsonl

      - name: Open, update or close the issue
        if: ${{ !cancelled() && steps.gate.outcome != 'skipped' }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          REPORT_URL: ${{ steps.upload.outputs.artifact-url }}
        run: evalkit github issue "$SUITE" --from "$RUNNER_TEMP/evalkit" --report-url "$REPORT_URL"
