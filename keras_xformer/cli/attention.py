"""`keras-xformer attention MODEL TEXT`."""

from pathlib import Path

import click

import keras_xformer as kx
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import MODEL, PATH
from keras_xformer.cli.opening import check_not_exported, load_task
from keras_xformer.data.output import staged


@click.command(params=[MODEL])
@click.argument("text")
@click.option("--output", type=PATH, required=True, help="A .html page or a .png picture.")
def attention(model: str, text: str, output: Path) -> None:
    """Show what a .keras MODEL or a checkpoint attends to in TEXT."""
    check_not_exported(model)
    if output.suffix.lower() not in (".html", ".png"):
        raise ValueError(f"--output must end in .html or .png, but is {output}.")
    with staged(output) as draft:
        maps = kx.attention_maps(load_task(model), text)
        from keras_xformer.attention.views import write_page, write_picture

        if output.suffix.lower() == ".png":
            write_picture(maps, draft)
        else:
            write_page(maps, text, draft)
    say(f"Wrote {output}.")
