"""`evalkit import` adds another tool's cases to a case file."""

from pathlib import Path

import click

from evalkit.pipeline.importing import import_cases


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="cases.jsonl",
    show_default=True,
    help="The case file to add to. Its cases are kept.",
)
@click.option("--prompt", metavar="TEMPLATE", help='How variables make a prompt, as in "{{name}} asks: {{question}}".')
def command(file: Path, out: Path, prompt: str | None) -> None:
    """Turn a promptfoo, DeepEval, ADK or AWS case FILE into cases, and list what did not carry over."""
    click.echo(str(import_cases(file, out=out, prompt=prompt)))
