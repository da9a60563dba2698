"""The adapter's names, keyword order and defaults, which are FlashInfer's, and `install`."""

import ast
import inspect
import operator
import subprocess
import sys
import textwrap
import types

import pytest
import torch
from harness import oracle
from harness.serving import DTYPE, HEADS, KV_HEADS, SIZES, ints, rows, scratch

import pagewarp.flashinfer as flashinfer

SIGNATURES = {
    "BatchPrefillWithPagedKVCacheWrapper.__init__": """
        float_workspace_buffer, kv_layout='NHD', use_cuda_graph=False, qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None,
        custom_mask_buf=None, mask_indptr_buf=None, backend='auto', jit_args=None, jit_kwargs=None,
        variant_owns_mask=False, max_total_num_rows=None, *, batch_invariant=False
    """,
    "BatchPrefillWithPagedKVCacheWrapper.plan": """
        qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, head_dim_vo=None, custom_mask=None,
        packed_custom_mask=None, causal=False, pos_encoding_mode='NONE',
        use_fp16_qk_reduction=False, sm_scale=None, window_left=-1, logits_soft_cap=None,
        rope_scale=None, rope_theta=None, q_data_type='float16', kv_data_type=None,
        o_data_type=None, non_blocking=True, prefix_len_ptr=None, token_pos_in_items_ptr=None,
        token_pos_in_items_len=0, max_item_len_ptr=None, seq_lens=None, seq_lens_q=None,
        block_tables=None, max_token_per_sequence=None, max_sequence_kv=None, fixed_split_size=None,
        disable_split_kv=False, uniform_q_len=None, use_token_head_sf=False, *, v_sf_swizzled=False,
        has_sinks=None
    """,
    "BatchPrefillWithPagedKVCacheWrapper.run": """
        q, paged_kv_cache, *args, q_scale=None, k_scale=None, v_scale=None, out=None, lse=None,
        return_lse=False, lse_base='log2', lse_layout='NH', enable_pdl=None, window_left=None,
        sinks=None, kv_cache_sf=None, skip_softmax_threshold_scale_factor=None,
        use_fp16_softmax=None, uses_spcompress=None
    """,
    "BatchPrefillWithPagedKVCacheWrapper.forward": """
        q, paged_kv_cache, causal=False, pos_encoding_mode='NONE', use_fp16_qk_reduction=False,
        k_scale=None, v_scale=None, window_left=-1, logits_soft_cap=None, sm_scale=None,
        rope_scale=None, rope_theta=None
    """,
    "BatchPrefillWithRaggedKVCacheWrapper.__init__": """
        float_workspace_buffer, kv_layout='NHD', use_cuda_graph=False, qo_indptr_buf=None,
        kv_indptr_buf=None, custom_mask_buf=None, mask_indptr_buf=None, backend='auto',
        jit_args=None, jit_kwargs=None, variant_owns_mask=False, *, batch_invariant=False
    """,
    "BatchPrefillWithRaggedKVCacheWrapper.plan": """
        qo_indptr, kv_indptr, num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo=None,
        custom_mask=None, packed_custom_mask=None, causal=False, pos_encoding_mode='NONE',
        use_fp16_qk_reduction=False, window_left=-1, logits_soft_cap=None, sm_scale=None,
        rope_scale=None, rope_theta=None, q_data_type='float16', kv_data_type=None,
        o_data_type=None, non_blocking=True, prefix_len_ptr=None, token_pos_in_items_ptr=None,
        token_pos_in_items_len=0, max_item_len_ptr=None, fixed_split_size=None,
        disable_split_kv=False, seq_lens=None, seq_lens_q=None, max_token_per_sequence=None,
        max_sequence_kv=None, v_indptr=None, o_indptr=None, qo_indptr_cpu=None, kv_indptr_cpu=None,
        uniform_q_len=None, use_token_head_sf=False, *, has_sinks=None
    """,
    "BatchPrefillWithRaggedKVCacheWrapper.run": """
        q, k, v, *args, q_scale=None, k_scale=None, v_scale=None, o_scale=None, out=None, lse=None,
        return_lse=False, lse_base='log2', lse_layout='NH', enable_pdl=None, kv_cache_sf=None
    """,
    "BatchPrefillWithRaggedKVCacheWrapper.forward": """
        q, k, v, causal=False, pos_encoding_mode='NONE', use_fp16_qk_reduction=False,
        window_left=-1, logits_soft_cap=None, sm_scale=None, rope_scale=None, rope_theta=None
    """,
    "BatchAttentionWithAttentionSinkWrapper.__init__": """
        float_workspace_buffer, kv_layout='NHD', use_cuda_graph=False, qo_indptr_buf=None,
        paged_kv_indptr_buf=None, paged_kv_indices_buf=None, paged_kv_last_page_len_buf=None,
        custom_mask_buf=None, mask_indptr_buf=None, backend='auto', pos_encoding_mode='NONE',
        use_fp16_qk_reduction=False, q_data_type=torch.bfloat16, kv_data_type=torch.bfloat16,
        head_dim_qk=128, head_dim_vo=128, window_left=-1
    """,
    "BatchDecodeWithPagedKVCacheWrapper.__init__": """
        float_workspace_buffer, kv_layout='NHD', use_cuda_graph=False, use_tensor_cores=False,
        paged_kv_indptr_buffer=None, paged_kv_indices_buffer=None,
        paged_kv_last_page_len_buffer=None, backend='auto', jit_args=None, jit_kwargs=None, *,
        batch_invariant=False
    """,
    "BatchDecodeWithPagedKVCacheWrapper.plan": """
        indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode='NONE', window_left=-1, logits_soft_cap=None, q_data_type='float16',
        kv_data_type=None, o_data_type=None, data_type=None, sm_scale=None, rope_scale=None,
        rope_theta=None, non_blocking=True, block_tables=None, seq_lens=None, fixed_split_size=None,
        disable_split_kv=False, q_len_per_req=1, *, window_right=0, is_causal=None,
        use_token_head_sf=False, v_sf_swizzled=False, has_sinks=None
    """,
    "BatchDecodeWithPagedKVCacheWrapper.run": """
        q, paged_kv_cache, *args, q_scale=None, k_scale=None, v_scale=None, out=None, lse=None,
        return_lse=False, enable_pdl=None, window_left=None, sinks=None, q_len_per_req=None,
        skip_softmax_threshold_scale_factor=None, kv_cache_sf=None
    """,
    "BatchDecodeWithPagedKVCacheWrapper.forward": """
        q, paged_kv_cache, pos_encoding_mode='NONE', q_scale=None, k_scale=None, v_scale=None,
        window_left=-1, logits_soft_cap=None, sm_scale=None, rope_scale=None, rope_theta=None
    """,
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper.__init__": """
        workspace_buffer, indptr_buffer, indices_buffer, last_page_len_buffer, kv_layout='NHD',
        use_tensor_cores=False
    """,
    "BatchDecodeWithAttentionSinkWrapper.__init__": """
        float_workspace_buffer, kv_layout='NHD', backend='auto', q_data_type=torch.bfloat16,
        kv_data_type=torch.bfloat16, head_dim_qk=128, head_dim_vo=128, window_left=-1, **kwargs
    """,
    "fast_decode_plan": """
        indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode='NONE', window_left=-1, logits_soft_cap=None, q_data_type=None,
        kv_data_type=None, data_type=None, sm_scale=None, rope_scale=None, rope_theta=None,
        non_blocking=True, fixed_split_size=None, disable_split_kv=False, q_len_per_req=1,
        global_override_indptr_cpu=None
    """,
}

DEEPSEEK_SIGNATURES = {
    "BatchMLAPagedAttentionWrapper.__init__": """
        float_workspace_buffer, use_cuda_graph=False, qo_indptr=None, kv_indptr=None,
        kv_indices=None, kv_len_arr=None, backend='auto', fp8q_backend='auto'
    """,
    "BatchMLAPagedAttentionWrapper.plan": """
        qo_indptr=None, kv_indptr=None, kv_indices=None, kv_len_arr=None, num_heads=None,
        head_dim_ckv=None, head_dim_kpe=None, page_size=None, causal=None, sm_scale=None,
        q_data_type=None, kv_data_type=None, use_profiler=False, *, metadata=None,
        cum_seq_lens_q=None, block_tables=None, seq_lens=None, max_q_len=None, query_layout=None,
        kv_cache_layout=None, lse_mode='none', output_dtype=None, output_scale='none',
        scale_mode='default', skip_softmax=False, enable_pdl=None, use_sinks=False
    """,
    "BatchMLAPagedAttentionWrapper.run": """
        q_nope=None, q_pe=None, ckv_cache=None, kpe_cache=None, out=None, lse=None,
        return_lse=False, profiler_buffer=None, kv_len=None, page_table=None,
        return_lse_base_on_e=False, o_scale=None, *, query=None, kv_cache=None, ckv_scale=None,
        ckv_scale_arr=None, kpe_scale=None, q_scale=None, sinks=None,
        skip_softmax_threshold_scale_factor=None, bmm1_scale=None, bmm2_scale=None
    """,
    "mla.trtllm_batch_decode_with_kv_cache_mla": """
        kv_cache, workspace_buffer, qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim, block_tables,
        seq_lens, max_seq_len, sparse_mla_top_k=0, out=None, bmm1_scale=1.0, bmm2_scale=1.0,
        sinks=None, skip_softmax_threshold_scale_factor=None, enable_pdl=None, backend='auto',
        is_var_seq=True, uses_shared_paged_kv_idx=True, lse=None, return_lse=False,
        cute_dsl_impl='auto', kv_scale_format='auto', cum_seq_lens_q=None, max_q_len=None,
        multi_ctas_kv_counter_buffer=None, sparse_mla_top_k_lens=None, enable_dcp=False, cp_world=1,
        cp_rank=0, causal_seqlens_kv_global=None, use_fp16_softmax=None, return_lse_base=None,
        batch_invariant=False
    """,
    "mla.xqa_batch_decode_with_kv_cache_mla": """
        kv_cache, workspace_buffer, qk_nope_head_dim, kv_lora_rank, qk_rope_head_dim, block_tables,
        seq_lens, max_seq_len, out=None, bmm1_scale=1.0, bmm2_scale=1.0, sinks=None, enable_pdl=None
    """,
    "fp8_paged_mqa_logits": """
        kv_fused, weights, block_tables, seq_lens, max_seq_len, *, output_dtype=torch.float32,
        epi_dtype=torch.float32, acc_dtype=torch.float32, schedule_meta=None, out=None
    """,
    "fp4_paged_mqa_logits": """
        q_sf, kv_fused, weights, block_tables, seq_lens, max_seq_len, *, sf_vec_size=32,
        output_dtype=torch.bfloat16, epi_dtype=torch.float32, is_kv_sf_interleaved=False,
        schedule_meta=None, out=None
    """,
    "compute_paged_mqa_logits_schedule": """
        device=None, *, next_n=1, variant='fp8', use_gpu_kernel=True, out=None
    """,
    "top_k": """
        k, sorted=False, deterministic=False, tie_break=<TopKTieBreak.NONE: 0>, dsa_graph_safe=False
    """,
    "top_k_page_table_transform": """
        src_page_table, lengths, k, row_to_batch=None, deterministic=False,
        tie_break=<TopKTieBreak.NONE: 0>, dsa_graph_safe=False, row_starts=None,
        page_table_row_starts=None, *, page_size=1, out=None, out_raw_indices=None
    """,
    "top_k_ragged_transform": """
        offsets, lengths, k, deterministic=False, tie_break=<TopKTieBreak.NONE: 0>,
        dsa_graph_safe=False, row_starts=None
    """,
}

# Arguments that cannot change a result, with a value that is not the default.
HINTS = {
    "backend": "fa3",
    "use_tensor_cores": True,
    "use_fp16_qk_reduction": True,
    "use_fp16_softmax": True,
    "non_blocking": False,
    "enable_pdl": False,
    "has_sinks": False,
    "uniform_q_len": 1,
    "max_token_per_sequence": 1,
    "max_sequence_kv": 32,
    "max_item_len_ptr": ints([0, 0]),
    "block_tables": ints([[1], [0]]),
    "qo_indptr_cpu": ints([0, 1, 2]),
    "kv_indptr_cpu": ints([0, 16, 32]),
    "global_override_indptr_cpu": ints([0, 1, 2]),
}
# `plan` repeats these arguments of a sink wrapper's constructor.
REPEATED = {"q_data_type", "kv_data_type", "head_dim_qk", "head_dim_vo", "window_left"}
WRAPPERS = [name.removesuffix(".run") for name in SIGNATURES if name.endswith(".run")]
FORWARDS_WITH_LSE = [f"{name}.forward_return_lse" for name in WRAPPERS]


def find(name):
    return operator.attrgetter(name)(flashinfer)


def spelled(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()][1:]
    return str(inspect.Signature(bare))[1:-1]


@pytest.mark.parametrize("name", SIGNATURES | DEEPSEEK_SIGNATURES)
def test_keywords_and_defaults(name):
    assert spelled(find(name)) == " ".join((SIGNATURES | DEEPSEEK_SIGNATURES)[name].split())


@pytest.mark.parametrize("name", WRAPPERS)
def test_old_aliases(name):
    wrapper = find(name)(scratch("cpu"))
    assert wrapper.begin_forward == wrapper.plan
    assert spelled(find(name).forward_return_lse) == spelled(find(name).forward)
    assert wrapper.end_forward() is None
    assert wrapper.reset_workspace_buffer(scratch("cpu"), scratch("cpu")) is None
    assert wrapper.is_cuda_graph_enabled is False


@pytest.mark.parametrize("name", [*SIGNATURES, *FORWARDS_WITH_LSE])
def test_every_argument_is_read_or_is_a_hint(name):
    function = find(name)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    unread = inspect.signature(function).parameters.keys() - read - {"self"}
    assert unread <= HINTS.keys() | (REPEATED if "Sink" in name else set())


@pytest.mark.parametrize("name", WRAPPERS)
def test_hints_change_no_bit(name):
    q, k, v = rows(2, HEADS, "cpu"), rows(32, KV_HEADS, "cpu"), rows(32, KV_HEADS, "cpu")
    if "Ragged" in name:
        batch, kv = (ints([0, 1, 2]), ints([0, 16, 32]), *SIZES), (k, v)
    else:
        queries = () if "Decode" in name else (ints([0, 1, 2]),)
        batch = *queries, ints([0, 1, 2]), ints([1, 0]), ints([16, 9]), *SIZES, 16
        kv = ((k.unflatten(0, (2, 16)), v.unflatten(0, (2, 16))),)

    def attend(hints):
        def taken_by(function):
            return {n: x for n, x in hints.items() if n in inspect.signature(function).parameters}

        wrapper = find(name)(scratch("cpu"), **taken_by(find(name)))
        wrapper.plan(*batch, q_data_type=DTYPE, **taken_by(wrapper.plan))
        return wrapper.run(q, *kv, **taken_by(wrapper.run))

    oracle.assert_same_bits(attend(HINTS), attend({}))


def test_the_graph_decode_wrapper_fills_its_buffers():
    buffers = ints([0, 0]), ints([0, 0, 0]), ints([0])
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(scratch("cpu"), *buffers)
    wrapper.plan(ints([0, 2]), ints([7, 5]), ints([3]), *SIZES, 16, q_data_type=torch.bfloat16)
    assert wrapper.is_cuda_graph_enabled and not wrapper.use_tensor_cores
    assert [buffer.tolist() for buffer in buffers] == [[0, 2], [7, 5, 0], [3]]


def test_install_gives_what_vllm_imports():
    program = """
        import importlib.util, sys
        import pagewarp
        assert "torch" not in sys.modules
        import pagewarp.flashinfer as adapter
        adapter.install()
        adapter.install()

        import flashinfer, flashinfer.sparse
        from flashinfer import (
            BatchAttentionWithAttentionSinkWrapper, BatchDecodeWithPagedKVCacheWrapper,
            BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper,
            get_seq_lens, nvfp4_quantize_append_paged_kv_cache_with_slot_mapping,
        )
        from flashinfer.cascade import merge_state
        from flashinfer.decode import _get_range_buf, get_seq_lens
        from flashinfer.decode import fast_decode_plan, trtllm_batch_decode_with_kv_cache
        from flashinfer.decode import trtllm_batch_decode_with_kv_cache_mla
        from flashinfer.mla import BatchMLAPagedAttentionWrapper
        from flashinfer.prefill import trtllm_batch_context_with_kv_cache
        from flashinfer.utils import (
            FP4Tensor, _get_range_buf, get_device_sm_count,
            get_trtllm_gen_multi_ctas_kv_counter_bytes,
        )
        assert flashinfer is adapter and flashinfer.sparse is adapter.sparse
        assert fast_decode_plan is adapter.fast_decode_plan
        assert importlib.util.find_spec("flashinfer")
        assert importlib.util.find_spec("flashinfer.page")
        assert importlib.util.find_spec("flashinfer.comm") is None
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_install_refuses_to_replace_an_imported_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", types.ModuleType("flashinfer"))
    with pytest.raises(RuntimeError, match="already imported"):
        flashinfer.install()
