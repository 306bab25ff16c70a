"""Reads the docs' pages."""

import re
import shlex


def commands(text):
    """The arguments of each whole `sapwood` command in a block of code."""
    for block in re.findall(r"^```\w*\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            is_part = re.match(r'\w+="', line)  # a shell variable, which a later line completes
            if (found := re.search(r"(?:^|\| |-m |bin/)sapwood (.*)", line.strip())) and not is_part:
                words = shlex.split(found[1], comments=True)
                yield words[: next((i for i, word in enumerate(words) if word in (">", "|", "<", "&")), None)]
