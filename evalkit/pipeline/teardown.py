"""`teardown` stops what a killed run left behind."""

from pathlib import Path

from evalkit.integrations.deploy.deployment import saved_deployments, stop_abandoned_draws, tear_down
from evalkit.records.errors import EvalkitError, InputError
from evalkit.records.wording import counted, listed
from evalkit.store.suite import suite_folder


def teardown(suite: Path | str) -> str:
    """Says what was torn down. Only the saved state is read, so a broken suite is no obstacle."""
    folder = suite_folder(suite).absolute()
    if not folder.is_dir():
        raise InputError(f"{suite}: no such folder; name the suite that was run")
    draws = stop_abandoned_draws(folder)
    deployments = saved_deployments(folder)
    failures = []
    for deployment in deployments:
        try:
            tear_down(deployment, folder)
        except EvalkitError as error:
            failures.append(f"{error}\nFix that and run this again, or delete {deployment.path(folder)} to give up.")
    if failures:
        raise EvalkitError("\n".join(failures))
    done = [counted(count, noun) for count, noun in ((len(deployments), "deployment"), (draws, "draw")) if count]
    return f"Tore down {listed(done)}." if done else "Nothing to tear down."
