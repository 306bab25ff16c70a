import numpy as np
import pytest
import torch

from sapwood.sampling.drawing import draw


@pytest.mark.parametrize("vocabulary", [1, 5, 256, 257, 3000])
def test_a_draw_by_blocks_inverts_the_whole_cumulative_sum(vocabulary):
    rng = np.random.default_rng(vocabulary)
    # Whole numbers add up exactly. Most are zero, and so are some whole blocks.
    weights = rng.integers(1, 9, (200, vocabulary)) * (rng.random((200, vocabulary)) < rng.random((200, 1)) ** 4)
    weights[np.arange(200), rng.integers(vocabulary, size=200)] += 1
    uniforms = np.r_[[0.0] * 20, [1 - 2**-53] * 20, rng.random(160)]
    expected = [
        np.searchsorted(row, u * row[-1], side="right") for row, u in zip(weights.cumsum(1), uniforms, strict=True)
    ]
    assert draw(torch.tensor(weights).float(), torch.tensor(uniforms), None, 1.0).tolist() == expected


def test_under_top_p_a_rows_token_does_not_depend_on_a_flat_row_beside_it():
    generator, vocabulary = torch.Generator().manual_seed(0), 49152
    rows = (5 * torch.randn(40, vocabulary, generator=generator)).bfloat16().float().softmax(-1)  # with many ties
    rows[-1] = 1 / vocabulary
    uniforms = torch.rand(40, dtype=torch.float64, generator=generator)
    alone = [draw(row[None], uniform[None], None, 0.9).item() for row, uniform in zip(rows, uniforms, strict=True)]
    assert draw(rows, uniforms, None, 0.9).tolist() == alone
