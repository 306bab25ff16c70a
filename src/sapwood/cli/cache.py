"""`sapwood cache`."""

import time
from typing import Annotated

import typer

from sapwood.data.wording import count
from sapwood.report.figures import duration, size
from sapwood.report.stdout import write_text

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """Show the cache, or prune it. SAPWOOD_CACHE moves it, and SAPWOOD_CACHE_LIMIT sets its size.

    \b
    sapwood cache
    sapwood cache prune --to 5GB
    """
    if context.invoked_subcommand:
        return
    from sapwood.runtime import cache_limit
    from sapwood.runtime.files import cache_root

    limit, entries = cache_limit.size_limit(), cache_limit.entries()
    write_text(f"{cache_root()} holds {size(sum(each.size for each in entries))}, of at most {size(limit)}.\n")
    if not entries:
        return
    claimed = cache_limit.in_use()
    rows = [("Folder", "Holds", "Entries", "In use", "Size", "Last used")]
    for kind, holds in cache_limit.KINDS.items():
        if own := [each for each in entries if each.kind == kind]:
            used = sum((kind, each.key) in claimed for each in own)
            age = "now" if used else _age(max(time.time() - own[-1].used, 0))
            rows.append((f"{kind}/", holds, f"{len(own):,}", f"{used:,}", size(sum(each.size for each in own)), age))
    write_text("\n" + "".join("{:<11}{:<21}{:>8}{:>8}{:>11}  {}\n".format(*row) for row in rows))


@app.command()
def prune(
    to: Annotated[str, typer.Option(metavar="SIZE", help="Stop at this size, keeping the latest entries.")] = "0",
) -> None:
    """Remove the entries that no run is using. Any that is needed again is computed again."""
    from sapwood.runtime import cache_limit
    from sapwood.runtime.files import cache_root, writing

    most, before = cache_limit.bytes_in(to, "--to"), cache_limit.entries()
    with writing(cache_root()):
        left = cache_limit.prune(most)
    removed = [each for each in before if not any(path.exists() for path in each.paths)]
    kept = ", which runs are using or you may not remove" * (left > most)
    write_text(f"Removed {size(sum(each.size for each in removed))}. That leaves {size(left)}{kept}.\n")


def _age(seconds: float) -> str:
    return f"{duration(seconds) if seconds < 86_400 else count(int(seconds // 86_400), 'day')} ago"
