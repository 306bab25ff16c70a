"""Where on the Hub a model is pushed."""

from typing import Annotated

from pydantic import Field

from sapwood.config.data import Name
from sapwood.config.section import Section


class PushSettings(Section):
    short_form = "repo"

    repo: Annotated[str, Field(min_length=1)]
    """The Hub repository, as `USER/NAME`, that the run's `model/` is pushed to when training ends."""
    branch: Annotated[Name, Field(min_length=1)] | None = None
    """The branch to push to, which is made from `main` if it is new."""
    public: bool = False
    """Whether a new repository is public. An existing one stays as it is."""
