"""The training methods. Each turns a step's examples into trees, and a pack's scores into loss terms."""

from collections.abc import Callable

from sapwood.methods.base import Context, Method
from sapwood.methods.distill import Distill
from sapwood.methods.kto import KTO
from sapwood.methods.latent.stages import LatentSFT
from sapwood.methods.preference import LOSSES, Preference, RewardModel
from sapwood.methods.rl.algorithms import ALGORITHMS
from sapwood.methods.rl.policy_gradient import PolicyGradient
from sapwood.methods.rl.vlpo import VLPO
from sapwood.methods.supervised import Supervised

BUILDERS: dict[str, Callable[[Context], Method]] = {
    "sft": Supervised,
    "distill": Distill,
    **dict.fromkeys(LOSSES, Preference),
    "kto": KTO,
    "reward": RewardModel,
    **dict.fromkeys(ALGORITHMS, PolicyGradient),
    "latent_sft": LatentSFT,
    "vlpo": VLPO,
}


def build_method(context: Context) -> Method:
    assert context.config.method is not None
    return BUILDERS[context.config.method.name](context)
