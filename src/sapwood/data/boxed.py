"""The answer that a worked solution ends in."""


def last_boxed(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, or None if there is none or it is never closed."""
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if opening else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:index]
    return None
