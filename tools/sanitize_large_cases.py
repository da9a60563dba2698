"""What `sanitize_cases.py --large` adds: tests with more types, options and tiles."""

import test_append_indexer
import test_append_mla
import test_cascade
import test_expert_layer
import test_gemm
import test_indexer
import test_indexer_select
import test_kv_cache
import test_layers
import test_merge
import test_packed_gemm
import test_rope
import test_routing
import test_sampling
import test_sampling_drafts
import test_sparse_gemm
import test_top_k
from harness import variants
from harness.batch import Batch, Case
from harness.case import E4M3
from harness.forms import EVERYTHING, FP8_CACHE, FULL_FP8
from harness.indexer import Format
from harness.mla import WILD_ID, Dense, Model, Sparse
from harness.step import check
from harness.targets import DriverTarget

from pagewarp import Status
from pagewarp.bench._workload import environment

MIXED = [(1, 200), (70, 70), (3, 0), (0, 9), (40, 275)]
CASES = {
    "pages of 16": Case(MIXED),
    "pages of 3": Case(MIXED, index="table", page_size=3, causal=False),
    "ragged": Case(MIXED, index="ragged"),
    "decode": Case([(1, 17), (1, 2500)]),
    "split": Case([(1, 2500), (20, 4500)], heads=(2, 1)),
    "window": Case(MIXED, window_left=40, sinks=True, positions="queries"),
    "FP8 cache": Case(MIXED, k_scale="head", v_scale="tensor", **FP8_CACHE),
    "full FP8": Case(MIXED, index="ragged", q_scale="token", **FULL_FP8),
    "FP8 rows of 72 bytes": Case(MIXED, head_dim=72, out_dtype=E4M3, **FULL_FP8),
    "heads of 192 and 128": Case(MIXED, head_dim=192, value_dim=128),
    "every option": Case([*MIXED, (2, 2500)], variant=variants.EVERY_HOOK, **EVERYTHING),
}


def faulty_batch() -> Batch:
    batch = Batch(Case([(1, 16), (20, 16), (1, 40), (20, 40)], index="table"))
    for request in (0, 1):
        batch.tensors["pages"][request, 0] = len(batch.tensors["k"])
        batch.requests[request].k[:] = batch.requests[request].v[:] = 0
    batch.tensors["lens"][2] = 1 << 20
    batch.requests[2].forget_keys()
    return batch


def check_attention(target: DriverTarget) -> None:
    for case in CASES.values():
        check(target, case)
    check(target, faulty_batch(), Status.BAD_PAGE_ID | Status.BAD_KV_LENGTH)


def check_merge(target: DriverTarget) -> None:
    states = test_merge.draw_states(3, (7, 3, 72), test_merge.BF16)
    test_merge.assert_merged(*test_merge.merged(target, *states), *states)


def check_cascade(target: DriverTarget) -> None:
    """Runs the placement kernel, and the merge of partial states."""
    test_cascade.check(target, test_cascade.Cascade(test_cascade.TREE), causal=True)


def check_append(target: DriverTarget) -> None:
    bf16 = test_kv_cache.BF16
    test_kv_cache.test_copies_keep_every_bit(target, bf16, (128, 72), "NHD", 5)
    test_kv_cache.test_computed_scales(target, bf16, E4M3, (128, 72), "HND", 16)


def check_mla(target: DriverTarget) -> None:
    """The long request is split, which runs the merge."""
    lengths = [(1, 900), (3, 70), (1, 0), (0, 9)]
    Dense(target, lengths).check()
    Dense(target, lengths, Model(heads=70, page_size=3, format="fp8-groups")).check()
    faulty = Dense(target, [(1, 100)])
    faulty.page_ids[0][0] = WILD_ID
    faulty.exact_keys[faulty.slots[0][:64]] = 0
    faulty.check(status=Status.BAD_PAGE_ID)


def check_sparse_mla(target: DriverTarget) -> None:
    for cache in ("16-bit", "record"):
        case = Sparse(target, 3, 300, Model(format=cache))
        case.slots[1, 7] = WILD_ID
        case.check(Status.BAD_PAGE_ID)


def check_indexer(target: DriverTarget) -> None:
    for form in (Format(), Format(fp4=True)):
        test_indexer.test_paged(target, form, 32)
        test_indexer.test_a_page_outside_the_cache_reads_as_zeros(target, form, WILD_ID)
        test_indexer_select.test_paged_and_ragged_in_any_workspace(target, form)
    test_indexer.test_a_schedule_changes_no_bit(target, None)
    test_indexer.test_keys_that_do_not_exist_are_left_out(target)


def check_top_k(target: DriverTarget) -> None:
    test_top_k.test_hard_rows(target, 20011, 700, test_top_k.F32, "lower")
    test_top_k.test_every_alignment_reads_only_its_row(target, 509, test_top_k.BF16)
    test_top_k.test_rows_that_reach_outside_are_cut(target)
    test_top_k.test_page_table(target, 3)


def check_deepseek_appends(target: DriverTarget) -> None:
    for seed in range(4):
        test_append_mla.test_random_cases(target, seed)
        test_append_indexer.test_random_cases(target, seed)


def check_sampling(target: DriverTarget) -> None:
    test_sampling.test_every_mix_of_filters(target, "logits", test_sampling.BF16, 4099, False)
    test_sampling.test_few_rows_share_that_pass_between_blocks(target)
    test_sampling_drafts.test_chains_of_any_length(target, 32)
    test_sampling_drafts.test_a_token_outside_the_vocabulary_ends_the_chain(target)


def check_layers(target: DriverTarget) -> None:
    test_layers.test_add_and_rmsnorm_in_place(target, 4096)
    for seed in range(4):
        test_layers.test_random_calls(target, seed)


def check_rope(target: DriverTarget) -> None:
    for seed in range(4):
        test_rope.test_random_calls(target, seed)
    test_rope.test_a_wild_indptr_stays_in_bounds(target)
    e5m2 = test_rope.E5M2
    test_rope.test_appending_gives_the_bytes_of_append_kv(
        target, e5m2, "computed", "HND", (72, 20, 8)
    )


def check_products(target: DriverTarget) -> None:
    for kind in test_gemm.KINDS:
        for way in "whole_tiles=0", "whole_tiles=1", "sums_in_cluster=1":
            with environment({"PAGEWARP_TUNE": f"gemm.splits=3,gemm.{way}"}):
                test_gemm.test_few_tokens(target, kind, 16, 264, 2192)
        test_gemm.test_many_tokens(target, kind)


def check_packed(target: DriverTarget) -> None:
    for tokens in (1, 130):
        test_packed_gemm.test_partial_tiles_and_steps(target, tokens)
        for kind in ("fp8", "int4"):
            test_sparse_gemm.test_partial_tiles_and_steps(target, kind, tokens)
    test_packed_gemm.test_a_damaged_order_reads_zeros(target)


def check_experts(target: DriverTarget) -> None:
    test_routing.test_ties_go_to_the_lower_group_and_id(target)
    for kind in test_expert_layer.KINDS:
        test_expert_layer.test_each_kind_of_weights(target, kind)
    test_expert_layer.test_bad_ids_are_skipped_and_flagged(target, WILD_ID)


CHECKS = {
    "attention": [check_attention],
    "cascade": [check_cascade],
    "mla": [check_mla, check_sparse_mla],
    "indexer": [check_indexer],
    "top_k": [check_top_k],
    "kv_cache": [check_append, check_deepseek_appends],
    "rope": [check_rope],
    "sampling": [check_sampling],
    "packed": [check_packed],
    "moe": [check_experts],
    "gemm": [check_products],
    "rows": [check_layers, check_merge],
}
