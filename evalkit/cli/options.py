"""Options that several commands share."""

import click

suite = click.argument("suite")
traces = click.option(
    "--traces", multiple=True, metavar="FILE", help="Use recorded traces and do not call the agent. May be repeated."
)
tier = click.option("--tier", metavar="NAME", help="Run only the cases of this tier, such as pr.")
resume = click.option("--resume", is_flag=True, help="Finish an interrupted run, reusing every call it paid for.")
cases = click.option(
    "--case", "cases", multiple=True, metavar="ID", help="Run only this case, or glob. May be repeated."
)
no_judges = click.option("--no-judges", is_flag=True, help="Run the code checks alone.")
no_report = click.option("--no-report", is_flag=True, help="Skip report.html.")
dry_run = click.option("--dry-run", is_flag=True, help="Check the suite and print the planned calls, making none.")
