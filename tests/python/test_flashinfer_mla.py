"""The adapter's MLA calls, driven as the engines drive them, against float64."""

import pytest
import torch
from harness import mla, oracle
from harness.mla import FP8, LATENT, SCALE
from harness.serving import captured, ints, never_waiting, offsets

import pagewarp.flashinfer as flashinfer
from pagewarp.flashinfer.mla import MLAPlanMetadata, trtllm_batch_decode_with_kv_cache_mla

pytestmark = pytest.mark.only("cpu", "gpu")

BF16, HEADS, PAGES = torch.bfloat16, 16, 400


@pytest.fixture
def device(target, monkeypatch):
    monkeypatch.setattr("pagewarp.flashinfer._plan_free._plans", {})  # Of another kernel set.
    return target.device


def workspace(device):
    return torch.full((16 if device == "cpu" else 40 << 20,), 255, dtype=torch.uint8, device=device)


class Batch:
    """Requests of (queries, keys) in shuffled pages. All other slots hold NaN."""

    def __init__(self, target, requests, spare_pages=0, q_dtype=BF16, **model):
        self.model = mla.Model(heads=HEADS, **{"page_size": 32} | model)
        generator, size = torch.Generator().manual_seed(len(requests)), self.model.page_size
        self.query_lens, self.kv_lens = zip(*requests, strict=True)
        self.counts = [-(-keys // size) + spare_pages for keys in self.kv_lens]
        self.pages = torch.randperm(PAGES, generator=generator)[: sum(self.counts)].int()
        lists = self.pages.split(self.counts)
        self.table = torch.nn.utils.rnn.pad_sequence(lists, True, mla.WILD_ID)
        self.slots = [
            (own[:, None] * size + torch.arange(size)).flatten()[:keys]
            for own, keys in zip(lists, self.kv_lens, strict=True)
        ]
        cache, self.keys = self.model.cache(PAGES, torch.cat(self.slots), generator)
        q = self.model.queries(sum(self.query_lens), generator)[0].to(q_dtype)
        self.q, self.cache, self.exact_q = target.put(q), mla.put(target, cache), q.double()

    def lists(self, device="cpu"):
        pages = self.pages.to(device)
        return (
            offsets(self.query_lens, device),
            offsets(self.counts, device),
            pages,
            ints(self.kv_lens, device),
        )

    def settings(self, causal=True):
        rope = 0 if self.model.rope == "none" else 64
        return (
            HEADS,
            LATENT,
            rope,
            self.model.page_size,
            causal,
            SCALE,
            self.q.dtype,
            self.cache.rows.dtype,
        )

    def parts(self):
        return *self.q.tensor_split([LATENT], -1), *self.cache.rows.tensor_split([LATENT], -1)

    def visible_slots(self, causal=True):
        return [
            slots[: max(len(slots) - queries + 1 + query, 0)] if causal else slots
            for queries, slots in zip(self.query_lens, self.slots, strict=True)
            for query in range(queries)
        ]

    def check(self, result, slots=None, **options):
        out, lse = result if isinstance(result, tuple) else (result, None)
        rows = zip(self.exact_q, slots or self.visible_slots(), strict=True)
        options = {"lse_base2": True} | options
        exact = [mla.attend(q[None], self.keys[own], **options) for q, own in rows]
        exact_out, exact_lse = map(torch.cat, zip(*exact, strict=True))
        oracle.assert_rows_close(out.cpu().flatten(0, -3), exact_out, self.model.bound)
        if lse is not None:
            oracle.assert_lse_close(lse.cpu().flatten(0, -2), exact_lse, self.model.bound)


def planned(batch, device, causal=True, index_device="cpu", **keywords):
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(device)[:16])
    wrapper.plan(*batch.lists(index_device), *batch.settings(causal), **keywords)
    return wrapper


MIXED = [(1, 70), (3, 64), (1, 0), (0, 9), (5, 3), (2, 200)]


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize(
    ("causal", "spare_pages", "rope"),
    [(True, 0, "joined"), (False, 2, "joined"), (True, 1, "none")],
)
def test_wrapper(target, device, on_host, causal, spare_pages, rope):
    batch = Batch(target, MIXED, spare_pages, rope=rope)
    wrapper = planned(batch, device)
    wrapper.run(*batch.parts())
    lists = batch.lists("cpu" if on_host else device)
    with never_waiting(device):
        wrapper.plan(*lists, *batch.settings(causal))
        result = wrapper.run(*batch.parts(), return_lse=True)
    batch.check(result, batch.visible_slots(causal))
    natural = wrapper.run(*batch.parts(), *result, True, return_lse_base_on_e=True)
    assert natural[0] is result[0] and natural[1] is result[1]
    batch.check(natural, batch.visible_slots(causal), lse_base2=False)


@pytest.mark.parametrize("form", ["csr", "dense"])
def test_metadata_and_whole_rows(target, device, form):
    batch, sinks = Batch(target, MIXED), torch.linspace(-1, 4, HEADS)
    lists = batch.lists()
    metadata = (
        MLAPlanMetadata.csr(*lists)
        if form == "csr"
        else MLAPlanMetadata.dense(lists[0], batch.table, lists[3])
    )
    wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(device))
    wrapper.plan(*[None] * 4, *batch.settings(), metadata=metadata, lse_mode="basee")
    scales = {"bmm1_scale": torch.tensor([2 * SCALE], device=device), "bmm2_scale": 0.25}
    result = wrapper.run(
        query=batch.q, kv_cache=batch.cache.rows, return_lse=True, sinks=sinks.to(device), **scales
    )
    batch.check(result, sinks=sinks, q_scale=2, out_scale=4, lse_base2=False)


@pytest.mark.parametrize(
    ("format", "name", "q_dtype"),
    [("fp8", "ckv_scale", FP8), ("fp8-groups", "ckv_scale_arr", BF16)],
)
def test_wrapper_with_an_fp8_cache(target, device, format, name, q_dtype):
    batch = Batch(target, MIXED, q_dtype=q_dtype, format=format)
    wrapper = planned(batch, device)
    scales = {name: batch.cache.latent_scale, "kpe_scale": batch.cache.rope_scale}
    out = wrapper.run(*batch.parts(), q_scale=0.5, **scales)
    assert out.dtype == BF16
    batch.check(out, q_scale=0.5)
    for given in ({}, {name: scales[name]}, scales | {"ckv_scale": 1.0, "ckv_scale_arr": out}):
        with pytest.raises(ValueError, match="needs kpe_scale, and exactly one of"):
            wrapper.run(*batch.parts(), **given)


def test_plan_grows_for_rows_that_only_the_device_knew(target, device, monkeypatch):
    monkeypatch.setattr("pagewarp.flashinfer.mla.LEAST_TOKENS", 4)
    batch = Batch(target, MIXED)
    batch.check(planned(batch, device, index_device=device).run(*batch.parts()))


@pytest.mark.parametrize("way", ["plan", "fast", "fast.default"])
def test_graph_follows_later_plans_and_sglangs_fast_plan(target, device, way):
    steps = [
        Batch(target, [(1, n) for n in lens], page_size=1)
        for lens in ((1, 1, 1), (150, 0, 97), (3, 260, 1))
    ]
    buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in (4, 4, PAGES, 3)]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(device), True, *buffers)
    first = steps[0]
    wrapper.plan(*first.lists(device), *first.settings())
    replay = captured(lambda: wrapper.run(*first.parts()), device)
    for batch in steps[1:]:
        first.q.copy_(batch.q)
        first.cache.rows.copy_(batch.cache.rows)
        qo_indptr, kv_indptr, pages, kv_lens = batch.lists()
        if way == "plan":
            wrapper.plan(qo_indptr, kv_indptr, pages, kv_lens, *batch.settings())
            assert buffers[3].tolist() == kv_lens.tolist()
        else:
            buffers[2][: len(pages)] = pages
            wrapper._causal, wrapper._page_size, wrapper._sm_scale = True, 1, SCALE
            plan = wrapper._cached_module.plan
            spaces = (
                wrapper._float_workspace_buffer,
                wrapper._int_workspace_buffer,
                wrapper._pin_memory_int_workspace_buffer,
            )
            with pytest.raises(ValueError, match="both must have one more"):
                plan(*spaces, qo_indptr[1:], kv_indptr, kv_lens, HEADS, LATENT, True)
            with pytest.raises(ValueError, match="the last call of plan failed"):
                wrapper.run(*batch.parts())
            with never_waiting(device):
                (plan if way == "fast" else plan.default)(
                    *spaces, qo_indptr, kv_indptr, kv_lens, HEADS, LATENT, True
                )
        batch.check(replay())
    with pytest.raises(ValueError, match="heads is 8; with use_cuda_graph it must stay 16"):
        wrapper.plan(*first.lists(), 8, *first.settings()[1:])


def test_wrapper_refusals(target, device):
    batch = Batch(target, MIXED)
    with pytest.raises(ValueError, match="call plan before run"):
        flashinfer.BatchMLAPagedAttentionWrapper(workspace(device)).run(*batch.parts())
    wrapper, (q, q_pe, *cache) = planned(batch, device), batch.parts()
    with pytest.raises(ValueError, match="have 11 rows; they must have the 12 of the plan"):
        wrapper.run(q[1:], q_pe[1:], *cache)
    with pytest.raises(ValueError, match=r"out has shape \[11, 16, 512\].*12.*16.*512"):
        wrapper.run(q, q_pe, *cache, out=torch.empty_like(q[1:]))
    with pytest.raises(TypeError, match=r"query has dtype torch\.float16"):
        wrapper.run(q.half(), q_pe, *cache)
    for name in (
        "profiler_buffer",
        "kv_len",
        "page_table",
        "o_scale",
        "skip_softmax_threshold_scale_factor",
    ):
        with pytest.raises(NotImplementedError, match=name):
            wrapper.run(*batch.parts(), **{name: 2.0})
    with pytest.raises(ValueError, match="head_dim_ckv is 256; it must be 512"):
        wrapper.plan(*batch.lists(), HEADS, 256, *batch.settings()[2:])
    with pytest.raises(ValueError, match="one more than the 5 of kv_len_arr"):
        wrapper.plan(*batch.lists()[:3], ints([1] * 5), *batch.settings())
    with pytest.raises(TypeError, match="sm_scale, q_data_type, kv_data_type must be given"):
        wrapper.plan(*batch.lists(), *batch.settings()[:5])
    with pytest.raises(ValueError, match="lse_mode is 'ln'; it must be"):
        wrapper.plan(*batch.lists(), *batch.settings(), lse_mode="ln")
    with pytest.raises(ValueError, match="the last call of plan failed"):
        wrapper.run(*batch.parts())


def test_append_with_no_rotary_channels(device):
    new = torch.randn(2, LATENT, device=device).bfloat16()
    cache = new.new_zeros(3, 4, LATENT)
    expected = cache.clone()
    expected[2, 3], expected[0, 0] = new
    rows = ints([0, 0], device), ints([3, 4], device)
    table = ints([2, 0], device), ints([0, 2], device), ints([1], device)
    flashinfer.append_paged_mla_kv_cache(new, new[:, :0], *rows, cache, cache[..., :0], *table)
    oracle.assert_same_bits(cache, expected)


def plan_free(query, cache, scratch, table, lens, **keywords):
    keywords = {"bmm1_scale": SCALE} | keywords
    return trtllm_batch_decode_with_kv_cache_mla(
        query, cache, scratch, 128, LATENT, 64, table, lens, 1, **keywords
    )


@pytest.mark.parametrize("tokens", [1, 3])
def test_plan_free_graph_follows_the_lengths(target, device, tokens):
    batch, scratch = Batch(target, [(tokens, keys) for keys in (100, 0, 33)]), workspace(device)
    lens = ints([tokens, 0, 32], device)
    inputs = (
        batch.q.unflatten(0, (3, tokens)),
        batch.cache.rows[:, None],
        scratch,
        batch.table.to(device),
        lens,
    )
    replay = captured(lambda: plan_free(*inputs, return_lse=True), device)
    lens.copy_(ints(batch.kv_lens))
    out, lse = replay()
    assert (out.shape, lse.shape) == ((3, tokens, HEADS, LATENT), (3 * tokens, HEADS))
    batch.check((out, lse))
    xqa = flashinfer.decode.xqa_batch_decode_with_kv_cache_mla
    oracle.assert_same_bits(xqa(*inputs[:3], 128, LATENT, 64, *inputs[3:], 1, None, SCALE), out)


def test_plan_free_ragged_fp8_with_scales_on_the_device(target, device):
    batch = Batch(target, MIXED, q_dtype=FP8, format="fp8")
    batch.keys[:, :LATENT] *= 32  # What is stored, which the two scales then multiply.
    batch.keys[:, LATENT:] *= 16
    indptr, _, _, lens = batch.lists(device)
    inputs = batch.q, batch.cache.rows, workspace(device), batch.table.to(device), lens
    bmm1_scale, bmm2_scale = torch.tensor([[SCALE / 32], [0.125]], device=device)
    options = {"cum_seq_lens_q": indptr, "return_lse": True, "return_lse_base": "basee"}
    result = captured(
        lambda: plan_free(*inputs, bmm1_scale=bmm1_scale, bmm2_scale=bmm2_scale, **options), device
    )()
    batch.check(result, q_scale=1 / 32, out_scale=8, lse_base2=False)


@pytest.mark.parametrize("bound", ["requests", "ragged", "tokens", "top_k_lens", None])
@pytest.mark.parametrize("format", ["16-bit", "record"])
def test_sparse(target, device, format, bound):
    batch, top = Batch(target, [(2, 200), (2, 1), (2, 30)], format=format), 64
    chosen = [slots.flip(0)[:top] for slots in batch.visible_slots()]
    # Past a bound lies a slot that would change the result.
    table = torch.full((6, top), -1 if bound is None else int(batch.slots[0][0]), dtype=torch.int32)
    for row, slots in zip(table, chosen, strict=True):
        row[: len(slots)] = slots
    counts, lens = ints(map(len, chosen), device), ints(batch.kv_lens, device)
    query, table, options = batch.q, table.to(device), {"sparse_mla_top_k": top}
    if bound == "ragged":
        options["cum_seq_lens_q"] = offsets(batch.query_lens, device)
    else:
        query, table = query.unflatten(0, (3, 2)), table.unflatten(0, (3, 2))
    if bound == "top_k_lens":
        options["sparse_mla_top_k_lens"], lens = counts, lens * 0
    lens = {"tokens": counts.view(3, 2), None: None}.get(bound, lens)
    inputs = query, batch.cache.rows[:, :, None], workspace(device), table, lens
    batch.check(captured(lambda: plan_free(*inputs, return_lse=True, **options), device)(), chosen)


@pytest.mark.parametrize("top", [0, 8])
def test_plan_free_takes_unsigned_lengths(target, device, top):
    batch = Batch(target, [(2, 20), (1, 3)])
    table = batch.slots[0][:top].int().repeat(3, 1) if top else batch.table
    inputs = batch.q, batch.cache.rows, workspace(device), table.to(device)

    def run(dtype):
        indptr, _, _, lens = (index.view(dtype) for index in batch.lists(device))
        return plan_free(*inputs, lens, cum_seq_lens_q=indptr, sparse_mla_top_k=top)

    oracle.assert_same_bits(run(torch.uint32), run(torch.int32))


def test_plan_free_refusals(target, device):
    batch = Batch(target, [(1, 5), (1, 9)])
    query, rest = (
        batch.q[:, None],
        (workspace(device), batch.table.to(device), ints([5, 9], device)),
    )
    inputs = query, batch.cache.rows, *rest
    with pytest.raises(
        ValueError, match=r"out has shape \[1, 1, 16, 512\]; it must be \[2, 1, 16, 512\]"
    ):
        plan_free(*inputs, out=query.new_empty(1, 1, HEADS, LATENT))
    with pytest.raises(
        ValueError, match=r"block_tables has shape \[2, 1\]; it must be \[2, 1, 8\]"
    ):
        plan_free(*inputs, sparse_mla_top_k=8)
    with pytest.raises(ValueError, match=r"\[400, 32, 584\].*656"):
        plan_free(query, query.new_empty(PAGES, 32, 584, dtype=torch.uint8), *rest)
    for name in ("enable_dcp", "batch_invariant", "skip_softmax_threshold_scale_factor"):
        with pytest.raises(NotImplementedError, match=name):
            plan_free(*inputs, **{name: True})
    with pytest.raises(NotImplementedError, match="float16 or bfloat16"):
        plan_free(*inputs, out=query.new_empty(2, 1, HEADS, LATENT, dtype=FP8))
