"""A vision-language model's way with images. It needs the model's processor and no weights."""

import json
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import transformers
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from sapwood.config.data import ImageBudget
from sapwood.data.records import Picture, RowError
from sapwood.data.vision import finding, pixels
from sapwood.data.vision.asked import Asked, SoftTokens, Unreadable, build_processor, check_in_context
from sapwood.data.vision.budgets import fit_sizes
from sapwood.data.vision.families import Family, Patches, Rows, Size, Tiles
from sapwood.errors import SapwoodError, first_line, require
from sapwood.hub.fetch import fetch
from sapwood.hub.parts import load_config, load_json, load_tokenizer
from sapwood.hub.source import Model, ModelSource, Place, resolve
from sapwood.runtime.hashing import digest
from sapwood.trees.tree import Image

if TYPE_CHECKING:
    from torch import Tensor

# By the class of the model's processor. Any other is `Asked`.
_WRITTEN_OUT: dict[str, type[Patches] | type[Tiles] | type[Rows]] = {
    "Idefics3Processor": Tiles,
    "SmolVLMProcessor": Tiles,
    "Qwen2VLProcessor": Patches,
    "Qwen2_5_VLProcessor": Patches,
    "Qwen3VLProcessor": Patches,
    "PixtralProcessor": Rows,
}
SUPPORTED = "SmolVLM, Qwen-VL, Qwen3.5, Gemma 3, Gemma 4, Mistral 3, LLaVA and their like"
_IMAGE_FILE, _PROCESSOR_FILE = "preprocessor_config.json", "processor_config.json"
_FILES = (_IMAGE_FILE, _PROCESSOR_FILE, "video_preprocessor_config.json")

Shown = tuple[NDArray[np.int32], Image]
"""An image's tokens, and the image as it would lie at the start of a branch."""


class ImageProcessor:
    """Every vision-language model has one. One that cannot prepare images says why at the first. Text still runs."""

    def __init__(self, source: ModelSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self._name, self._tokenizer, self._config = source.name, tokenizer, config
        self._files = _processor_files(source, source.having(_IMAGE_FILE))
        self._kind = written_out(config) or _WRITTEN_OUT.get(self._processor_class)
        self._tile_tokens = _tile_tokens(config, self._settings) if self._kind is Tiles else 0
        self._ids: dict[Size, NDArray[np.int32]] = {}
        self._refusal: str | None = None
        self.placeholder: str | None = None
        """What a chat template writes for an image."""
        self.patch = ""
        """What stands for an image in a text until its size is settled: one token, within any margins."""
        self.patch_id = -1
        """An image's features go, in order, to those of its tokens that have this id."""
        self.controls: tuple[str, ...] = ()
        added = tokenizer.get_added_vocab()
        try:
            spelling = self._kind or self._family
            if spelling.patch not in added:
                raise SapwoodError(
                    f"The tokenizer of {source.name} lacks the image token {spelling.patch}. Use the model's own."
                )
        except SapwoodError as error:
            self._refusal = str(error)
        else:
            self.placeholder, self.patch_id = spelling.placeholder, added[spelling.patch]
            self.patch, self.controls = spelling.patch.join(spelling.margins), tuple(filter(spelling.is_control, added))
        self.control_ids: tuple[int, ...] = tuple(sorted(added[token] for token in self.controls))
        """The tokens that only an image may bring: no text gives one, and none is sampled."""

    @classmethod
    def load(cls, model: Model) -> "ImageProcessor | None":
        """None for a model that takes no images."""
        config = load_config(model)
        return cls(resolve(model), config, load_tokenizer(model)) if cls.supports(config) else None

    @staticmethod
    def supports(config: PreTrainedConfig) -> bool:
        """Whether the model takes images, as transformers has it."""
        is_listed = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        return is_listed and getattr(config, "vision_config", True) is not None

    @cached_property
    def fingerprint(self) -> str:
        settings = json.dumps(self._settings, sort_keys=True)
        # A run's data fingerprint covers this, so it must stay as it is for the families that it has been stored for.
        rest = str(self._tile_tokens) if self._kind in (Tiles, Patches) else json.dumps(self._outer, sort_keys=True)
        return digest(self._pixels_class, settings, rest)

    def save(self, folder: Path) -> None:
        """Writes the processor's settings. Its chat template is the tokenizer's, and is saved with that."""
        for name, content in self._files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def show(self, pictures: Mapping[str, Picture], budget: ImageBudget) -> dict[str, Shown]:
        """The tokens for one row's images. Raises `OverBudget` if they cannot fit."""
        family = self._family
        for picture in pictures.values():
            try:
                family.tokens(family.settle(family.start(picture.size)))
            except pixels.BadImage as error:
                raise RowError(f"{finding.name(picture)} {error}") from None
        try:
            sizes = fit_sizes(family, [picture.size for picture in pictures.values()], budget)
            tokens = list(map(self._ids_of, sizes))
        except pixels.BadImage as error:
            raise RowError(f"an image {error}") from None
        return {
            mark: (ids, Image(0, len(ids), self._key(picture.key, size), picture.source, size))
            for (mark, picture), size, ids in zip(pictures.items(), sizes, tokens, strict=True)
        }

    def sample(self) -> Shown:
        """Faint noise, in as few tokens as still make a grid."""
        family, noise = self._family, np.random.default_rng(0).integers(112, 144, (64, 96, 3), dtype=np.uint8)
        from PIL.Image import fromarray

        content, size = pixels.encode(fromarray(noise)), family.start((96, 64))
        size = family.settle(family.shrink((96, 64), size, min(12, family.area(size))))
        ids = self._ids_of(size)
        return ids, Image(0, len(ids), self._key(digest(content), size), content, size)

    def grid(self, image: Image) -> tuple[int, int]:
        """The rows and columns of its tokens (Qwen), or of its tiles (SmolVLM)."""
        return self._family.grid(image.size)

    def inputs(self, image: Image) -> "dict[str, Tensor]":
        """What the processor gives for this image alone, such as `pixel_values` in float32, but for the ids."""
        try:
            content = finding.read(image.source)
            if self._key(digest(content), image.size) != image.key:
                raise pixels.BadImage("or the model's processor has changed since the rows were read. Start again.")
            return dict(self._family.inputs(pixels.decode(content), image.size))
        except pixels.BadImage as error:
            named = f"The image {image.source}" if isinstance(image.source, str) else "An image in the data"
            raise SapwoodError(f"{named} {error}") from None

    def _key(self, content_key: str, size: Size) -> str:
        return digest(content_key, repr(size), self.fingerprint)

    @property
    def _settings(self) -> dict[str, Any]:
        """Newer models keep the image processor's settings inside the processor's."""
        return dict(self._files.get(_PROCESSOR_FILE, {}).get("image_processor") or self._files.get(_IMAGE_FILE, {}))

    @property
    def _outer(self) -> dict[str, Any]:
        """The settings of the processor that joins the image processor to the tokenizer."""
        return dict(self._files.get(_PROCESSOR_FILE, {}))

    @property
    def _processor_class(self) -> str:
        named = self._outer.get("processor_class") or self._settings.get("processor_class")
        return str(named or _usual_processor(self._config))

    @property
    def _pixels_class(self) -> str:
        """Pillow's wherever there is one, so that the pixels are the same whether torchvision is installed or not."""
        from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

        usual = next(iter((IMAGE_PROCESSOR_MAPPING_NAMES.get(self._config.model_type) or {}).values()), "")
        named = self._settings.get("image_processor_type") or ""
        name = (
            (usual or named if written_out(self._config) else named or usual).removesuffix("Fast").removesuffix("Pil")
        )
        return f"{name}Pil" if hasattr(transformers, f"{name}Pil") else str(name)

    def _ids_of(self, size: Size) -> NDArray[np.int32]:
        if size not in self._ids:
            ids = self._tokenizer.encode(self._family.text(size), add_special_tokens=False)
            self._ids[size] = np.array(ids, dtype=np.int32)
        return self._ids[size]

    @cached_property
    def _family(self) -> Family:
        if self._refusal:
            raise SapwoodError(self._refusal)
        require("PIL", "vision", "Reading images")
        if not self._settings:
            raise SapwoodError(
                f"The model {self._name} has no {_IMAGE_FILE}, which says how to prepare its images. "
                "Copy that file from the model that it was made from."
            )
        build = self._stock(self._pixels_class).from_dict
        processor = fetch("image processor", self._name, lambda: build(self._settings))
        if self._kind is Tiles:
            return Tiles(processor, self._tile_tokens)
        if self._kind is Rows:
            return Rows(processor, self._outer.get("patch_size", 16) * self._outer.get("spatial_merge_size", 1))
        return Patches(processor) if self._kind else self._asked(processor)

    def _asked(self, image_processor: Any) -> Asked:
        kind = self._stock(self._processor_class)
        try:
            if not getattr(self._config, "image_token_id", None):
                raise Unreadable("its config names no token that stands for an image")
            processor = build_processor(kind, self._outer, image_processor, self._tokenizer)
            family = (SoftTokens if hasattr(image_processor, "max_soft_tokens") else Asked)(processor, self._config)
            check_in_context(family, self._tokenizer)
        except Unreadable as error:
            raise self._cannot(str(error)) from error
        except Exception as error:  # a processor that is used in a way that it does not expect can raise anything
            if isinstance(cause := error.__cause__ or error, pixels.BadImage):
                raise self._cannot("its processor lays an image's tokens out in a way of its own") from error
            raise self._cannot(f"its processor raised {type(cause).__name__}: {first_line(cause)}") from error
        return family

    def _stock(self, name: str) -> Any:
        """One of transformers' classes. In place of one that it cannot import, it may have a dummy."""
        try:
            kind = getattr(transformers, name, None)
        except ModuleNotFoundError as error:
            package = getattr(error.__cause__, "name", None) or "a package"
            raise self._cannot(f"its {name} needs {package}", "Install that") from error
        if kind is None:
            raise self._cannot(f"transformers has no {name or 'processor for it'}")
        if getattr(kind, "is_dummy", False):
            missing = [each for each in kind._backends if each != "vision" and not find_spec(str(each))]
            raise self._cannot(f"its {name} needs {' and '.join(missing) or 'a package'}", "Install that")
        return kind

    def _cannot(self, reason: str, remedy: str = "Name another model") -> SapwoodError:
        return SapwoodError(
            f"The model {self._name} cannot read images: {reason.rstrip('.')}. {remedy}, or use rows without images."
        )


def written_out(config: PreTrainedConfig) -> type[Patches] | type[Tiles] | type[Rows] | None:
    """The family that any model of this type is of."""
    return _WRITTEN_OUT.get(_usual_processor(config))


def _usual_processor(config: PreTrainedConfig) -> str:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # which takes seconds

    return str(PROCESSOR_MAPPING_NAMES.get(config.model_type, ""))


def _tile_tokens(config: Any, settings: Mapping[str, Any]) -> int:
    """How many features the model makes of one tile, which the processor may make smaller than the encoder's own."""
    side = (settings.get("max_image_size") or {}).get("longest_edge", config.vision_config.image_size)
    return int((side // config.vision_config.patch_size) ** 2 // config.scale_factor**2)


def _processor_files(source: ModelSource, place: Place) -> dict[str, Any]:
    found = {name: load_json(source, place, name) for name in _FILES}
    # A template in here would take the place of the one that is saved with the tokenizer.
    return {name: {k: v for k, v in file.items() if k != "chat_template"} for name, file in found.items() if file}
