"""A model's renderer, where there are no rows to prepare."""

from sapwood.config.data import DataSettings
from sapwood.config.model import ModelSettings
from sapwood.data.rendering import Renderer


def load_renderer(model: ModelSettings, data: DataSettings, *, whole_chats: bool = False) -> Renderer:
    return Renderer.load(
        model,
        template=data.template,
        options=data.template_options,
        allow_control_tokens=data.allow_control_tokens,
        whole_chats=whole_chats,
        budget=data.image_tokens,
    )
