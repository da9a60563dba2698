"""vLLM's scaled products, called as vLLM calls them."""

import pytest
import torch
from harness.gemm import Product

from pagewarp.vllm import cutlass_scaled_mm, cutlass_scaled_mm_azp

needs_torch_tensors = pytest.mark.only("cpu", "gpu")


def placed(target, product):
    return {name: target.put(tensor) for name, tensor in product.inputs.items()}


@needs_torch_tensors
@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("scale_b_shape", [(-1,), (1, -1), (-1, 1)])
@pytest.mark.parametrize("scales", ["tensor", "row"])
def test_scales_of_channels_are_a_row_or_a_column(target, kind, scale_b_shape, scales):
    product = Product(kind, 5, 16, 2048, weight_scales=scales)  # As many channels as blocks.
    given = placed(target, product)
    scale_b = given["weight_scales"].reshape(scale_b_shape)
    out = cutlass_scaled_mm(
        given["a"], given["weights"].T, given["a_scales"], scale_b, torch.bfloat16, given["bias"]
    )
    product.assert_right(out.cpu())


@needs_torch_tensors
@pytest.mark.parametrize(
    ("channels", "depth"), [(256, 256), (272, 528), (16, 2048), (272, 128), (128, 128)]
)
def test_block_scales_are_inferred(target, channels, depth):
    product = Product("block", 6, channels, depth, bias=False)
    a, weights, a_scales, weight_scales = placed(target, product).values()
    out = cutlass_scaled_mm(a, weights.T, a_scales, weight_scales.T, torch.bfloat16)
    product.assert_right(out.cpu())


@needs_torch_tensors
@pytest.mark.parametrize("zeros", ["tensor", "row"])
def test_zero_points_with_leading_axes(target, zeros):
    product = Product("int8", 6, 48, 160, zeros=zeros)
    given = placed(target, product)
    azp, azp_adj = given["a_zeros"], given["weight_sums"][None]
    azp, azp_adj = (azp.reshape(2, 3, 1), azp_adj) if zeros == "row" else (None, azp * azp_adj)
    a, scale_a = (given[name].unflatten(0, (2, 3)) for name in ("a", "a_scales"))
    b, scale_b = given["weights"].T, given["weight_scales"]
    out = cutlass_scaled_mm_azp(a, b, scale_a, scale_b, torch.bfloat16, azp_adj, azp, given["bias"])
    assert out.shape == (2, 3, 48)
    product.assert_right(out.flatten(0, 1).cpu())


def test_a_vector_and_no_tokens():
    b, one = torch.ones(8, 32, dtype=torch.int8).T, torch.ones(())
    assert cutlass_scaled_mm(b[:, 0], b, one, one, torch.float16).tolist() == [32] * 8
    assert cutlass_scaled_mm(b.new_empty(3, 0, 32), b, one, one, torch.float16).shape == (3, 0, 8)


def test_refusals_name_vllms_arguments():
    a, one = torch.ones(4, 32, dtype=torch.int8), torch.ones(1)
    row_major = torch.ones(32, 16, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"cutlass_scaled_mm: .* stride 1 \(here weights is b\.T"):
        cutlass_scaled_mm(a, row_major, one, one, torch.float16)
    with pytest.raises(ValueError, match=r"must be \[\.\.\., K\] and \[K, N\]"):
        cutlass_scaled_mm(a, row_major[0], one, one, torch.float16)
    with pytest.raises(TypeError, match=r"out_dtype is torch\.float32"):
        cutlass_scaled_mm(a, row_major, one, one, torch.float32)
    with pytest.raises(TypeError, match="b of type NoneType"):
        cutlass_scaled_mm(a, None, one, one, torch.float16)
