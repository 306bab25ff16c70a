"""The independent side of the latent tests: Monet as its paper states it, with dense masks and a stock cache.

The switches have the original's names, and are applied one by one to a square mask.
"""

import inspect
from itertools import product

import numpy as np
import torch
from transformers import DynamicCache

from sapwood.trees.visibility import Role

SWITCHES = (
    "mask_question_image",
    "latent_can_see_all_previous",
    "not_mask_image",
    "mask_latent",
    "only_see_image_tokens",
    "only_see_latent_tokens",
    "cannot_see_question_image",
    "only_see_question_and_latent",
)
COMBINATIONS = [
    frozenset(name for name, on in zip(SWITCHES, flags, strict=True) if on) for flags in product((0, 1), repeat=8)
]
DEFAULT = frozenset({"latent_can_see_all_previous"})
CAUSAL = DEFAULT | {"not_mask_image"}


def our_settings(switches):
    """The mapping that docs/latents.md gives."""
    views = {
        "only_see_question_and_latent": "question_text_and_slots",
        "only_see_latent_tokens": "own_slots",
        "only_see_image_tokens": "own_image",
        "cannot_see_question_image": "no_question_images",
    }
    return {
        "hide_question_images": "mask_question_image" in switches,
        "slots_see_context": "latent_can_see_all_previous" in switches,
        "hide_auxiliary_images": "not_mask_image" not in switches,
        "hide_slots": "mask_latent" in switches,
        "observations_see": next((view for name, view in views.items() if name in switches), "context"),
    }


def random_roles(rng, *, auxiliary=True, steps=None):
    """Any number of question images, in later turns too, and of steps, tiles and observations."""

    def some(role, least=1):
        return [role] * rng.integers(least, 4)

    def image(frame, patch):
        return [role for _ in range(rng.integers(1, 3)) for role in [frame, *some(patch)]] + [frame]

    def question_images(most):
        return [r for _ in range(rng.integers(0, most + 1)) for r in image(Role.QUESTION_FRAME, Role.QUESTION_PATCH)]

    roles = some(Role.PROMPT) + question_images(2) + some(Role.PROMPT, 0) + some(Role.TEXT)
    slots, tags = some(Role.SLOT), rng.random() < 0.7
    for _ in range(rng.integers(0, 4) if steps is None else steps):
        roles += image(Role.AUXILIARY_FRAME, Role.AUXILIARY_PATCH) if auxiliary else []
        roles += [Role.START, *slots, Role.END, *some(Role.TEXT, 0)]
        for _ in range(rng.integers(0, 3)):
            roles += [Role.OPEN] * tags + some(Role.OBSERVATION) + [Role.CLOSE] * tags + some(Role.TEXT)
        roles += question_images(1) if rng.random() < 0.2 else []
    return np.array(roles + some(Role.TEXT), dtype=np.uint8)


def locate(roles):
    """For each step, its image's patches, its slots and its observation blocks."""
    steps, patches = [], []
    for position, role in enumerate(roles):
        if role == Role.AUXILIARY_PATCH:
            patches.append(position)
        elif role == Role.START:
            steps.append((patches, [], []))
            patches = []
        elif role == Role.SLOT:
            steps[-1][1].append(position)
        elif role == Role.OBSERVATION and steps:
            if roles[position - 1] != Role.OBSERVATION:
                steps[-1][2].append([])
            steps[-1][2][-1].append(position)
    return steps


def dense_mask(roles, switches, dropped=()):
    """[queries, keys], true where visible."""
    roles = roles.tolist()
    everyone, steps = range(len(roles)), locate(roles)

    def having(*wanted):
        return [position for position in everyone if roles[position] in wanted]

    def put(rows, columns, value):
        mask[np.ix_(np.array(rows, dtype=int), np.array(columns, dtype=int))] = value

    def only(rows, columns):
        put(rows, everyone, False)
        put(rows, columns, True)

    mask = np.tri(len(roles), dtype=bool)
    question, framed = having(Role.QUESTION_PATCH), having(Role.QUESTION_PATCH, Role.QUESTION_FRAME)
    if "mask_question_image" in switches:
        put([position for position in everyone if position not in question], question, False)
    for patches, slots, _ in steps:
        only(slots, everyone if "latent_can_see_all_previous" in switches else patches + slots)
    for patches, slots, _ in steps if "not_mask_image" not in switches else ():
        put(everyone, patches, False)
        put(patches + slots, patches, True)
    for _, slots, _ in steps if "mask_latent" in switches else ():
        put(everyone[slots[-1] + 1 :], slots, False)
    for patches, slots, blocks in steps:
        for block in blocks:
            if "only_see_image_tokens" in switches:
                only(block, patches)
            if "only_see_latent_tokens" in switches:
                only(block, [] if "mask_latent" in switches else slots)
            if "cannot_see_question_image" in switches:
                put(block, framed, False)
            if "only_see_question_and_latent" in switches:
                only(block, having(Role.PROMPT, Role.SLOT))
            put(block, block, True)
    if last := having(Role.END) or framed:
        put(everyone[last[-1] + 1 :], dropped, False)
    return np.tril(mask) | np.eye(len(roles), dtype=bool)


def released_masks(roles):
    """Stage 2's second and first pass under the default switches, as the released code has them."""
    causal, slots = np.tri(len(roles), dtype=bool), roles == Role.SLOT
    second = causal.copy()
    for patches, own, _ in locate(roles.tolist()):
        second[np.ix_(np.setdiff1d(range(len(roles)), own), patches)] = False
    unmasked = slots | np.isin(roles, (Role.AUXILIARY_PATCH, Role.AUXILIARY_FRAME, Role.START))
    return second, np.where(unmasked[:, None], causal, second)


def inputs(model, branch, image_processor=None):
    """The embeddings [1, length, width] and the position ids that the stock model hands to its decoder."""
    ids = torch.tensor(branch.ids).long()[None]
    if not branch.images:
        return model.get_input_embeddings()(ids), torch.arange(len(branch))[None]
    each, seen = [image_processor.inputs(image) for image in branch.images], {}
    is_qwen = "image_grid_thw" in each[0]
    pixels = {name: torch.cat([one[name] for one in each], 0 if is_qwen else 1) for name in each[0]}
    if is_qwen:
        pixels["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    with model.get_decoder().register_forward_pre_hook(lambda _, a, kwargs: seen.update(kwargs), with_kwargs=True):
        model(input_ids=ids, use_cache=False, **pixels)
    return seen["inputs_embeds"], seen["position_ids"] if is_qwen else torch.arange(len(branch))[None]


def forward(model, embeddings, positions, visible, cache=None):
    """The input embeddings and each layer's output, the last one normed: [layers, length, width]."""
    bias = torch.where(torch.tensor(visible), 0, torch.finfo(torch.float32).min)[None, None]
    decoder = model.get_decoder()
    argument = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
    output = decoder(
        inputs_embeds=embeddings,
        position_ids=positions,
        attention_mask=bias,
        use_cache=cache is not None,
        output_hidden_states=True,
        **{argument: cache},
    )
    return torch.cat([embeddings, *output.hidden_states[1:-1], output.last_hidden_state])


def first_pass(model, embeddings, positions, roles, visible):
    """The latents, one after another. What is fed back is detached, and what is returned keeps its graph."""
    cache, latents, done = DynamicCache(), [], 0
    for slot in np.flatnonzero(roles == Role.SLOT):
        part = embeddings[:, done:slot]
        if latents:
            part = torch.cat([latents[-1].detach()[None, None], part[:, 1:]], 1)
        latents.append(forward(model, part, positions[..., done:slot], visible[done:slot, :slot], cache)[-1, -1])
        done = slot
    return torch.stack(latents) if latents else embeddings[0, :0]


def both_passes(model, branch, visible, first_visible=None, image_processor=None):
    """The latents [slots, width], and the states of the parallel pass that has them in its slots."""
    embeddings, positions = inputs(model, branch, image_processor)
    first_visible = visible if first_visible is None else first_visible
    latents = first_pass(model, embeddings, positions, branch.roles, first_visible)
    filled = embeddings.index_copy(1, torch.tensor(np.flatnonzero(branch.roles == Role.SLOT)), latents[None])
    return latents, forward(model, filled, positions, visible)
