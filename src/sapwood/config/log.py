"""Where a run's figures and messages go, besides its folder and the terminal."""

from sapwood.config.section import Section


class LogSettings(Section):
    pass
