"""What `sapwood inspect` prints."""

import io

from rich.console import Console

from sapwood.report.inspection import show


def shown(prepared, encoding="utf-8", config=None, **options):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    show(prepared, Console(file=file, width=40, **options), config)
    file.seek(0)
    return file.read()
