# Written by `evalkit init --github`. Make the job below a required status check.
name: evalkit-data-support

# There is no `paths:` filter: a required check that never starts holds a pull request for ever.
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
  merge_group:

concurrency:
  group: evalkit-data-support-${{ github.event.pull_request.number || github.ref }}
  cancel-in-progress: true

permissions:
  actions: read # To learn which commit a label was set on.
  contents: read # Never write: a pull request may not edit the history of main.
  pull-requests: write # For the comment.

env:
  SUITE: "data/support"

jobs:
  gate:
    name: evalkit-data-support
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false # Or the agent could read the token.

      - name: Fetch the base commit and see what changed
        id: base
        env:
          BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
          PULL_HEAD: ${{ github.event.pull_request.head.sha }}
          GITHUB_TOKEN: ${{ github.token }}
          GIT_CONFIG_COUNT: 1
          GIT_CONFIG_KEY_0: credential.helper
          GIT_CONFIG_VALUE_0: '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
        run: |
          # The event's base can be older than the commit that GitHub merged the pull request into.
          read -r first second <<< "$(git cat-file commit HEAD | sed -n '/^$/q; s/^parent //p' | xargs)"
          if [ -n "$second" ] && [ "$second" = "$PULL_HEAD" ]; then BASE=$first; fi
          git fetch --no-tags --depth=1 origin "$BASE"
          echo "sha=$BASE" >> "$GITHUB_OUTPUT"

          # The gate is skipped only if nothing else changed. List only what the agent never reads.
          harmless=(README.md CHANGELOG.md CONTRIBUTING.md LICENSE .github/ISSUE_TEMPLATE)
          if git diff --quiet "$BASE" HEAD -- . "${harmless[@]/#/:!}"; then
            echo "skip=true" >> "$GITHUB_OUTPUT"
            echo "evalkit did not run: nothing changed that the agent reads." >> "$GITHUB_STEP_SUMMARY"
          fi

      - name: Fetch the history of main
        if: steps.base.outputs.skip != 'true'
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
        if: steps.base.outputs.skip != 'true'
        with:
          python-version: "3.12"

      - name: Install
        if: steps.base.outputs.skip != 'true'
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

      - name: Read the labels and count the attempts
        id: prepare
        if: steps.base.outputs.skip != 'true'
        env:
          BASE: ${{ steps.base.outputs.sha }}
          GITHUB_TOKEN: ${{ github.token }}
        run: evalkit github prepare "$SUITE" --base "$BASE"

      - name: Gate
        id: gate
        if: steps.base.outputs.skip != 'true'
        timeout-minutes: 60
        # The agent runs in this step. Add the keys it needs, but never the GitHub token.
        env:
          BASE: ${{ steps.base.outputs.sha }}
          ACCEPT: ${{ steps.prepare.outputs.accept == 'true' && '--accept-suite-change' || '' }}
        run: >-
          exec evalkit gate "$SUITE" --tier pr --base "$BASE" ${ACCEPT:+"$ACCEPT"} --out "$RUNNER_TEMP/evalkit"
          --history "$RUNNER_TEMP/main/history.jsonl" --replay "$RUNNER_TEMP/main/replay.jsonl"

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

      - name: Comment
        if: ${{ !cancelled() && steps.gate.outcome != 'skipped' }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          REPORT_URL: ${{ steps.upload.outputs.artifact-url }}
        run: evalkit github comment "$SUITE" --from "$RUNNER_TEMP/evalkit" --report-url "$REPORT_URL"
