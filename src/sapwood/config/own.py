"""The keys that name a user's own loss or advantage estimator."""

from sapwood.config.data import Function
from sapwood.config.section import Section


class OwnLoss(Section):
    loss: Function | None = None
    """Your own loss in place of the method's, as `file.py:name`, `module:name` or a callable."""


class OwnAdvantage(Section):
    advantage: Function | None = None
    """Your own advantage estimator in place of the method's, as `file.py:name`, `module:name` or a callable."""
