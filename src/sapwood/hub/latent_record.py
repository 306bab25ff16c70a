"""What a saved model says of its latent training. Its generation config holds it, which adapters have too."""

from dataclasses import asdict, dataclass

from transformers import GenerationConfig

from sapwood.errors import SapwoodError
from sapwood.hub.parts import load_generation_config
from sapwood.hub.source import Model, resolve
from sapwood.trees.visibility import Rules

KEY = "latent_reasoning"


@dataclass(frozen=True)
class LatentRecord:
    stage: int  # of `latent_sft`
    slots: int | None  # None after stage 1, which has no latents
    rules: Rules  # that it was trained under
    shifted: bool = False  # whether VLPO trained it under `rollout.latent_shift`
    observation_tags: bool | None = None  # whether its rows kept them; None if it does not say

    @classmethod
    def of(cls, config: GenerationConfig | None) -> "LatentRecord | None":
        if (saved := getattr(config, KEY, None)) is None:
            return None
        try:
            required = saved["stage"], saved["slots"], Rules(**saved["rules"])
            return cls(*required, saved.get("shifted", False), saved.get("observation_tags"))
        except (KeyError, TypeError) as error:
            raise SapwoodError(
                f"{KEY} in the model's generation_config.json cannot be read. Restore the file, or upgrade Sapwood."
            ) from error

    @classmethod
    def load(cls, model: Model) -> "LatentRecord | None":
        """Reads no weights."""
        return cls.of(load_generation_config(resolve(model)))

    def write(self, config: GenerationConfig) -> None:
        setattr(config, KEY, asdict(self))
        config._from_model_config = False  # or transformers would drop the key when it loads the file
