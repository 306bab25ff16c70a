"""The divergences of GKD (arXiv 2306.13649, equation 1), written out over full logits with torch's own KL."""

import torch
from torch.distributions import Categorical, kl_divergence

from tests.support import plain


def divergence(student_logits, teacher_logits, kind="reverse_kl", beta=0.5, temperature=1.0):
    shared = min(student_logits.shape[-1], teacher_logits.shape[-1])
    q, p = (Categorical(logits=each[..., :shared].double() / temperature) for each in (student_logits, teacher_logits))
    if kind != "jsd":
        return kl_divergence(p, q) if kind == "forward_kl" else kl_divergence(q, p)
    m = Categorical(beta * p.probs + (1 - beta) * q.probs)
    return beta * kl_divergence(p, m) + (1 - beta) * kl_divergence(q, m)


def divergences(student, teacher, branches, views=None, **options):
    """For each branch, that at each of its trained tokens. The teacher reads `views`."""
    with torch.no_grad():
        theirs = plain.distributions(teacher, views or branches)
    return [divergence(*pair, **options) for pair in zip(plain.distributions(student, branches), theirs, strict=True)]
