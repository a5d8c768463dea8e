# Written by `evalkit init --github`. Each night, holds the default branch to its baseline on every tier.
# After each merge, runs the tier pr. Both runs join the history that pull requests are held to.
name: evalkit-data-support-nightly

on:
  push:
    branches: ["main", "master"] # The default branch must be among them.
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

concurrency:
  group: evalkit-data-support-nightly-${{ github.event_name }}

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

      - name: Fetch the history of main
        if: github.event_name == 'push'
        env:
          BRANCH: evalkit-data-support-history
          GITHUB_TOKEN: ${{ github.token }}
          GIT_CONFIG_COUNT: 1
          GIT_CONFIG_KEY_0: credential.helper
          GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
        run: |
          git clone --quiet --depth=1 --branch="$BRANCH" "$(git remote get-url origin)" "$RUNNER_TEMP/main" ||
            echo "There is no history to be had, so the gate has the baseline alone."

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
        continue-on-error: ${{ github.event_name == 'push' }} # After a merge it only records.
        # The agent runs in this step. Add the keys it needs, but never the GitHub token.
        run: |
          if [ "$GITHUB_EVENT_NAME" = push ]; then
            exec evalkit gate "$SUITE" --out "$RUNNER_TEMP/evalkit" --tier pr \
              --history "$RUNNER_TEMP/main/history.jsonl" --replay "$RUNNER_TEMP/main/replay.jsonl"
          fi
          # With no history, so that a slow slide cannot become the standard, and no replay, so that it sees the model.
          exec evalkit gate "$SUITE" --out "$RUNNER_TEMP/evalkit" --no-replay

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
          # Another run may push first.
          for attempt in 1 2 3; do
            git init --quiet --initial-branch="$BRANCH" "$RUNNER_TEMP/history-$attempt"
            cd "$RUNNER_TEMP/history-$attempt"
            known=$(git ls-remote "$origin" "refs/heads/$BRANCH")
            if [ -n "$known" ]; then git pull --quiet --depth=1 "$origin" "refs/heads/$BRANCH"; fi
            evalkit history add "$RUNNER_TEMP/evalkit" --to history.jsonl
            recording="$RUNNER_TEMP/evalkit/replay.jsonl" # The model calls that pull requests replay.
            if [ "$GITHUB_EVENT_NAME" = push ] && [ -f "$recording" ]; then cp "$recording" .; fi
            git add --all
            git -c user.name=evalkit -c user.email=evalkit@localhost commit --quiet --allow-empty -m "Add run $GITHUB_RUN_ID"
            if git push --quiet "$origin" "$BRANCH"; then break; fi
            [ "$attempt" -lt 3 ]
          done
          if [ "$GITHUB_EVENT_NAME" != push ]; then evalkit github trends history.jsonl; fi

      - name: Open, update or close the issue
        if: ${{ !cancelled() && steps.gate.outcome != 'skipped' && github.event_name != 'push' }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          REPORT_URL: ${{ steps.upload.outputs.artifact-url }}
        run: evalkit github issue "$SUITE" --from "$RUNNER_TEMP/evalkit" --report-url "$REPORT_URL"
