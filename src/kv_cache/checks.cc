#include "kv_cache/checks.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "attention/check_scale.h"
#include "attention/row_axes.h"
#include "core/element.h"
#include "kv_cache/slots.h"

namespace pagewarp::kv_cache {
namespace {

/// The keys or the values among the arguments, with their names.
struct SideArguments {
  const char* name;
  const char* cache_name;
  const char* scale_name;
  const char* dim_name;
  const TensorView& source;
  const TensorView& cache;
  const Scale& scale;
};

/// What keys and values have in common. `k` and `k_cache` set it.
struct Shared {
  Device device;
  DType dtype;
  DType cache_dtype;
  std::int64_t tokens;
  std::int64_t heads;
  std::int64_t pages;       ///< 1 if the cache is not paged.
  std::int64_t page_slots;  ///< The page size, or the rows of an unpaged cache.
  attn::RowAxes axes;
  bool compute_scales;

  [[nodiscard]] bool paged() const { return axes.page != attn::RowAxes::kNone; }
};

void check_types(const Checker& check, const TensorView& k, const TensorView& k_cache) {
  check.dtype("k_cache", k_cache,
              {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2});
  if (dtype_bytes(k_cache.dtype) == 1) {
    check.dtype("k", k, {DType::kFloat16, DType::kBFloat16, k_cache.dtype});
  } else {
    check.dtype("k", k, {k_cache.dtype});
  }
}

Shared check_shared(const Checker& check, const AppendTensors& tensors,
                    const AppendOptions& options) {
  const TensorView& k = tensors.k;
  const TensorView& cache = tensors.k_cache;
  check.shape("k", k, {{"tokens"}, {"kv_heads"}, {"head_dim"}});
  if (cache.rank != 3 && cache.rank != 4) {
    check.fail("k_cache " + (cache.given() ? "has shape " + shape_string(cache) : "is not given") +
               "; it must have 4 axes, or 3 if it is not paged");
  }
  check_types(check, k, cache);
  check.range("the head count of k", k.shape[1], 1, attn::kMaxHeads);
  check.range("the token count of k", k.shape[0], 0, attn::kMaxQueryRows / k.shape[1]);

  const bool paged = cache.rank == 4;
  const attn::RowAxes axes = attn::kv_axes(paged ? 1 : 0, cache.rank, options.layout);
  const std::int64_t pages = paged ? cache.shape[axes.page] : 1;
  const std::int64_t page_slots = cache.shape[axes.slot];
  check.range(paged ? "the page size of k_cache" : "the token count of k_cache", page_slots, 0,
              kMaxSlots);
  check.range("the page count of k_cache", pages, 0,
              kMaxSlots / std::max<std::int64_t>(page_slots, 1));
  return {.device = k.device,
          .dtype = k.dtype,
          .cache_dtype = cache.dtype,
          .tokens = k.shape[0],
          .heads = k.shape[1],
          .pages = pages,
          .page_slots = page_slots,
          .axes = axes,
          .compute_scales = options.compute_scales};
}

attn::HeadRows check_source(const Checker& check, const Shared& shared, const SideArguments& side) {
  check.tensor(side.name, side.source, shared.device, shared.dtype,
               {{"tokens", shared.tokens}, {"kv_heads", shared.heads}, {side.dim_name}});
  const std::int64_t dim = side.source.shape[2];
  if (dim < 8 || dim > kMaxDim || dim % 8 != 0) {
    check.fail(std::string(side.name) + " has shape " + shape_string(side.source) + "; its " +
               side.dim_name + " must be a multiple of 8 from 8 to " + std::to_string(kMaxDim));
  }
  attn::check_row_alignment(check, side.name, side.source);
  return attn::head_rows(side.source);
}

attn::KvRows check_cache(const Checker& check, const Shared& shared, const SideArguments& side) {
  const Axis pages{"pages", shared.pages};
  const Axis slots{shared.paged() ? "page_size" : "kv_tokens", shared.page_slots};
  const Axis heads{"kv_heads", shared.heads};
  const Axis row{side.dim_name, side.source.shape[2]};
  const auto require = [&](std::initializer_list<Axis> shape) {
    check.tensor(side.cache_name, side.cache, shared.device, shared.cache_dtype, shape);
  };
  const bool heads_first = shared.axes.head < shared.axes.slot;
  if (shared.paged()) {
    heads_first ? require({pages, heads, slots, row}) : require({pages, slots, heads, row});
  } else {
    heads_first ? require({heads, slots, row}) : require({slots, heads, row});
  }
  attn::check_row_alignment(check, side.cache_name, side.cache);
  check.distinct_elements(side.cache_name, side.cache);
  check.apart(side.cache_name, side.cache, side.name, side.source);
  return attn::rows_of(side.cache, shared.axes);
}

void check_computed_scale(const Checker& check, const SideArguments& side) {
  const TensorView& tensor = side.scale.tensor;
  TensorView rows = side.cache;
  --rows.rank;
  if (tensor.rank != rows.rank ||
      !std::equal(rows.shape.begin(), rows.shape.begin() + rows.rank, tensor.shape.begin())) {
    check.fail(std::string(side.scale_name) +
               (tensor.given() ? " has shape " + shape_string(tensor) : " is not a tensor") +
               "; with compute_scales it must be a tensor of shape " + shape_string(rows));
  }
  if (side.scale.value != 1) {
    check.fail(std::string(side.scale_name) + " has the value " + number_string(side.scale.value) +
               "; with compute_scales it must be 1");
  }
  check.distinct_elements(side.scale_name, tensor);
}

attn::RowScales check_scales(const Checker& check, const Shared& shared,
                             const SideArguments& side) {
  if (shared.dtype == shared.cache_dtype && (is_given(side.scale) || shared.compute_scales)) {
    check.fail(std::string(shared.compute_scales ? "compute_scales" : side.scale_name) +
               " is given, but " + side.name + " already has the cache's dtype " +
               dtype_name(shared.dtype) + "; scales are only for quantising to FP8");
  }
  if (shared.compute_scales) check_computed_scale(check, side);
  return attn::check_scale(check, side.scale_name, side.scale, side.cache, shared.axes);
}

Side check_side(const Checker& check, const Shared& shared, const SideArguments& side) {
  return {.source = check_source(check, shared, side),
          .cache = check_cache(check, shared, side),
          .scales = check_scales(check, shared, side)};
}

}  // namespace

Append check_append(const Checker& check, const AppendTensors& tensors,
                    const AppendOptions& options) {
  const Shared shared = check_shared(check, tensors, options);
  Problem problem{};
  problem.k = check_side(
      check, shared,
      {"k", "k_cache", "k_scale", "head_dim", tensors.k, tensors.k_cache, options.k_scale});
  problem.v = check_side(
      check, shared,
      {"v", "v_cache", "v_scale", "value_dim", tensors.v, tensors.v_cache, options.v_scale});
  check.apart("v_cache", tensors.v_cache, "k_cache", tensors.k_cache);
  if (options.compute_scales) {
    check.apart("v_scale", options.v_scale.tensor, "k_scale", options.k_scale.tensor);
  }
  problem.slots =
      check_slots(check, shared.device,
                  {tensors.slots, tensors.status, shared.tokens, shared.pages * shared.page_slots});
  problem.rows = static_cast<int>(shared.tokens * shared.heads);
  problem.heads = Divisor::of(static_cast<int>(shared.heads));
  problem.page_slots = Divisor::of(std::max(static_cast<int>(shared.page_slots), 1));
  return {{.type = element_of(shared.dtype),
           .cache_type = element_of(shared.cache_dtype),
           .head_dim = static_cast<int>(tensors.k.shape[2]),
           .value_dim = static_cast<int>(tensors.v.shape[2]),
           .compute_scales = options.compute_scales},
          problem};
}

}  // namespace pagewarp::kv_cache
