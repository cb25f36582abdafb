import click

from hpcdispatch.client.remote.server import serve


@click.command("serve", hidden=True)
def command() -> None:
    """Serve a client on another machine, which starts this through ssh."""
    serve()
