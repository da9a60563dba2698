#include "rope/checks.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "attention/kernels/batch.h"
#include "core/element.h"
#include "kv_cache/checks.h"
#include "layers/rows.h"
#include "rope/turns.h"

namespace pagewarp::rope {
namespace {

static_assert(kBadPosition == kStatusBadPosition);

/// The queries or the keys among the arguments, with their names.
struct HeadArguments {
  const char* name;
  const char* out_name;
  const char* scale_name;
  const char* heads_name;
  const TensorView& in;
  const TensorView& out;
  const Scale& scale;
  bool needs_out;
};

Heads check_heads(const Checker& check, layers::RowChecker& rows, const TensorView& q,
                  const HeadArguments& side) {
  const Axis tokens{"tokens", q.shape[0]};
  const Axis dim{"head_dim", q.shape[2]};
  check.tensor(side.name, side.in, q.device, q.dtype, {tokens, {side.heads_name}, dim});
  const std::int64_t heads = side.in.shape[1];
  check.range(side.heads_name, heads, 0, attn::kMaxHeads);
  const std::int64_t divisor = std::max<std::int64_t>(heads, 1);
  check.range("the token count", tokens.size, 0, attn::kMaxQueryRows / divisor);
  Heads result{};
  result.in = rows.input(side.name, side.in);
  result.rows = static_cast<int>(tokens.size * heads);
  result.heads = Divisor::of(static_cast<int>(divisor));
  if (side.needs_out || side.out.given()) {
    check.tensor(side.out_name, side.out, q.device,
                 {q.dtype, DType::kFloat8E4M3, DType::kFloat8E5M2},
                 {tokens, {side.heads_name, heads}, dim});
    result.out = rows.output(side.out_name, side.out);
    rows.in_place_or_apart(side.out_name, side.out, side.name, side.in);
  }
  result.scale.entries.data = reinterpret_cast<const u8*>(
      layers::check_output_scale(check, side.scale_name, side.scale, side.out_name, side.out));
  result.scale.value = side.scale.value;
  return result;
}

IndexList check_list(const Checker& check, const char* name, const TensorView& list, Device device,
                     Axis axis) {
  check.tensor(name, list, device, {DType::kInt32, DType::kInt64}, {axis});
  check.elements(name, list);
  return {static_cast<const u8*>(list.data), stride_bytes(list, 0), list.dtype == DType::kInt64};
}

Positions check_positions(const Checker& check, const RopeTensors& tensors) {
  const Device device = tensors.q.device;
  Positions result{};
  if (!tensors.indptr.given() && !tensors.offsets.given()) {
    result.list =
        check_list(check, "positions", tensors.positions, device, {"tokens", tensors.q.shape[0]});
    return result;
  }
  if (tensors.positions.given()) {
    check.fail("positions is given with indptr or offsets; give either it or those two");
  }
  result.list = check_list(check, "offsets", tensors.offsets, device, {"requests"});
  const std::int64_t requests = tensors.offsets.shape[0];
  check.range("the length of offsets", requests, 0, attn::kMaxRequests);
  result.indptr =
      check_list(check, "indptr", tensors.indptr, device, {"requests + 1", requests + 1});
  result.requests = static_cast<int>(requests);
  return result;
}

int check_rotary_dim(const Checker& check, const RopeTensors& tensors, const RopeOptions& options) {
  const bool table = tensors.cos_sin.given();
  if (table) check.shape("cos_sin", tensors.cos_sin, {{"positions"}, {"rotary_dim"}});
  const std::int64_t head_dim = tensors.q.shape[2];
  const std::int64_t usual = table ? tensors.cos_sin.shape[1] : head_dim;
  const std::int64_t dim = options.rotary_dim == 0 ? usual : options.rotary_dim;
  const std::int64_t most =
      table ? head_dim : std::min<std::int64_t>(head_dim, 2 * kMaxComputedPairs);
  if (dim < 2 || dim > most || dim % 2 != 0) {
    check.fail("rotary_dim is " + std::to_string(dim) + "; it must be even, and from 2 to " +
               std::to_string(most));
  }
  return static_cast<int>(dim);
}

Table check_table(const Checker& check, layers::RowChecker& rows, const RopeTensors& tensors,
                  const RopeOptions& options, int rotary_dim) {
  const TensorView& table = tensors.cos_sin;
  check.tensor("cos_sin", table, tensors.q.device, table.dtype,
               {{"positions"}, {"rotary_dim", rotary_dim}});
  if (table.dtype != tensors.q.dtype) {
    check.dtype("cos_sin", table, {tensors.q.dtype, DType::kFloat32});
  }
  check.range("the row count of cos_sin", table.shape[0], 1, attn::kMaxKvLen);
  if (options.ramp || options.rope.theta != Rope{}.theta || options.rope.scale != Rope{}.scale) {
    check.fail("cos_sin is given with rope or ramp; those are only for computed frequencies");
  }
  const attn::HeadRows checked = rows.input("cos_sin", table);
  return {checked.data, checked.token_stride, table.shape[0]};
}

void check_frequencies(const Checker& check, const RopeOptions& options) {
  check.positive("rope.theta", static_cast<float>(options.rope.theta));
  check.positive("rope.scale", static_cast<float>(options.rope.scale));
  if (!options.ramp) return;
  check.positive("ramp.low", static_cast<float>(options.ramp->low));
  check.positive("ramp.high", static_cast<float>(options.ramp->high));
  check.positive("ramp.context", static_cast<float>(options.ramp->context));
  if (options.ramp->high < options.ramp->low) {
    check.fail("ramp.high is " + number_string(options.ramp->high) +
               "; it must be at least ramp.low, which is " + number_string(options.ramp->low));
  }
}

void check_keys(const Checker& check, layers::RowChecker& rows, const RopeTensors& tensors,
                const RopeOptions& options, bool appends, Problem& problem) {
  const bool has_keys = tensors.k.given() || tensors.k_out.given() || is_given(options.k_out_scale);
  if (!has_keys && !appends) return;
  problem.k = check_heads(check, rows, tensors.q,
                          {"k", "k_out", "k_out_scale", "kv_heads", tensors.k, tensors.k_out,
                           options.k_out_scale, !appends});
  check.apart("q_out", tensors.q_out, "k", tensors.k);
  check.apart("k_out", tensors.k_out, "q", tensors.q);
  check.apart("k_out", tensors.k_out, "q_out", tensors.q_out);
}

void check_cache(const Checker& check, const RopeTensors& tensors, const RopeCache& cache,
                 Config& config, Problem& problem) {
  const kv_cache::Append append = kv_cache::check_append(
      check, {tensors.k, cache.v, cache.k_cache, cache.v_cache, cache.slots, tensors.status},
      cache.options);
  check.apart("q_out", tensors.q_out, "v", cache.v);
  check.apart("k_out", tensors.k_out, "v", cache.v);
  config.value_dim = append.config.value_dim;
  config.cache_type = append.config.cache_type;
  config.compute_scales = append.config.compute_scales;
  problem.cache = append.problem;
}

}  // namespace

Config check_rope(const Checker& check, const RopeTensors& tensors, const RopeCache* cache,
                  const RopeOptions& options, HostArgs& args) {
  const TensorView& q = tensors.q;
  check.shape("q", q, {{"tokens"}, {"query_heads"}, {"head_dim"}});
  check.dtype("q", q, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
  check.range("head_dim", q.shape[2], 2, kMaxHeadDim);
  Config config{};
  config.type = config.table_type = config.cache_type = element_of(q.dtype);
  config.head_dim = static_cast<int>(q.shape[2]);
  config.rotary_dim = check_rotary_dim(check, tensors, options);
  config.interleaved = options.interleaved;

  Problem& problem = args.problem = {};
  layers::RowChecker rows(check);
  problem.q = check_heads(
      check, rows, q,
      {"q", "q_out", "q_out_scale", "query_heads", q, tensors.q_out, options.q_out_scale, true});
  check_keys(check, rows, tensors, options, cache != nullptr, problem);
  config.q_out_type = element_of(tensors.q_out.dtype);
  config.k_out_type = tensors.k_out.given() ? element_of(tensors.k_out.dtype) : config.type;
  problem.positions = check_positions(check, tensors);
  problem.status = check.status(tensors.status, q.device);
  if (cache != nullptr) check_cache(check, tensors, *cache, config, problem);

  if (tensors.cos_sin.given()) {
    problem.table = check_table(check, rows, tensors, options, config.rotary_dim);
    config.table = true;
    config.table_type = element_of(tensors.cos_sin.dtype);
  } else {
    check_frequencies(check, options);
    const Turns& turns = turns_of(options.rope, options.ramp, config.pairs());
    std::copy_n(turns.begin(), round_up(config.pairs(), kSpanColumns), args.turns);
  }
  config.fit_run(rows.run());
  return config;
}

}  // namespace pagewarp::rope
