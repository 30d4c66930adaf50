"""A chunk's attention over a long cache, against masked attention in float64."""

import pytest
import torch

from unmat.integrations import _prompt_attention


@pytest.mark.cuda
@pytest.mark.parametrize("least_pairs", [1, 2**40], ids=["split", "whole"])
@pytest.mark.parametrize(("dtype", "dimensions"), [(torch.bfloat16, 128), (torch.float16, 80)])
def test_each_row_attends_causally_past_its_padding(monkeypatch, least_pairs, dtype, dimensions):
    monkeypatch.setattr(_prompt_attention, "_LEAST_PAIRS_FOR_CUDNN", least_pairs)
    query = 2 * torch.randn(3, 70, 4, dimensions, device="cuda", dtype=dtype).transpose(1, 2)
    keys, values = torch.randn(2, 3, 2, 400, dimensions, device="cuda", dtype=dtype)[:, :, :, :333]
    paddings, positions = [0, 101, 300], torch.arange(333, device="cuda")
    mask = (positions <= positions[-70:, None]) & (positions >= positions[paddings].view(3, 1, 1, 1))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), keys.double(), values.double(), mask, scale=0.1, enable_gqa=True
    )
    found = _prompt_attention.by_flash(query, keys, values, paddings, 0.1)
    torch.testing.assert_close(found.double(), expected.nan_to_num().transpose(1, 2), atol=0.02, rtol=0.02)
