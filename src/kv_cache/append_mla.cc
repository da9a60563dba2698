// The public `append_mla`: check the arguments, then hand them to the device's back end.
#include <string>

#include "core/checks.h"
#include "core/element.h"
#include "kv_cache/cpu.h"
#include "kv_cache/cuda.h"
#include "kv_cache/slots.h"
#include "kv_cache/token_rows.h"
#include "mla/check_cache.h"
#include "pagewarp/mla.h"
#include "trace/record_deepseek.h"

namespace pagewarp {
namespace kv_cache {
namespace {

void check_width(const Checker& check, const AppendMlaTensors& tensors) {
  const TensorView& rows = tensors.rows;
  check.shape("rows", rows, {{"tokens"}, {"channels"}});
  check.dtype("rows", rows, {DType::kFloat16, DType::kBFloat16});
  if (rows.shape[1] == mla::kLatentDim) return;
  if (rows.shape[1] != mla::kLatentDim + mla::kRopeDim) {
    check.fail("rows has shape " + shape_string(rows) +
               "; a row must have 576 channels, or 512 latent ones");
  }
  if (tensors.rope.given()) {
    check.fail("rope is given, but rows has shape " + shape_string(rows) +
               "; it goes only with rows of 512 channels");
  }
}

TokenRows check_rope(const Checker& check, const AppendMlaTensors& tensors, TokenRows latent,
                     bool cache_has_rope) {
  const TensorView& rows = tensors.rows;
  const bool joined = rows.shape[1] != mla::kLatentDim;
  if (cache_has_rope && !joined && !tensors.rope.given()) {
    check.fail("rope is not given, and rows has shape " + shape_string(rows) +
               "; the cache has rotary channels, so one of them must have");
  }
  if (!cache_has_rope && (joined || tensors.rope.given())) {
    check.fail(std::string(joined ? "rows has 576 channels" : "rope is given") +
               ", but the cache has no rotary channels; it needs cache.rope or rows of 576");
  }
  if (joined && latent.data != nullptr) {
    return {latent.data + (mla::kLatentDim * dtype_bytes(rows.dtype)), latent.stride};
  }
  if (!tensors.rope.given()) return {};
  check.tensor("rope", tensors.rope, rows.device, rows.dtype,
               {{"tokens", rows.shape[0]}, {"channels", mla::kRopeDim}});
  return check_token_rows(check, "rope", tensors.rope);
}

void check_written(const Checker& check, const AppendMlaTensors& tensors,
                   const mla::CheckedCache& checked) {
  const MlaCache& cache = tensors.cache;
  check.range("the page count of cache.rows", checked.cache.pages, 0,
              kMaxSlots / checked.cache.page_size.value);
  check.distinct_elements("cache.rows", cache.rows);
  check.apart("cache.rows", cache.rows, "rows", tensors.rows);
  if (cache.rope.given()) {
    check.distinct_elements("cache.rope", cache.rope);
    check.apart("cache.rope", cache.rope, "cache.rows", cache.rows);
  }
  const Scale& scale = cache.latent_scale;
  if (!checked.format.group_scales || !scale.tensor.given()) return;
  check.distinct_elements("cache.latent_scale", scale.tensor);
  check.apart("cache.latent_scale", scale.tensor, "cache.rows", cache.rows);
  if (scale.value != 1) {
    check.fail("cache.latent_scale has the value " + number_string(scale.value) +
               "; with a scale for each 128 channels it must be 1");
  }
}

}  // namespace
}  // namespace kv_cache

void append_mla(const AppendMlaTensors& tensors, bool power_of_two_scales, Stream stream) {
  const Checker check{"append_mla"};
  const TensorView& rows = tensors.rows;
  kv_cache::check_width(check, tensors);
  const mla::CheckedCache checked = mla::check_cache(check, tensors.cache, rows.dtype, rows.device);
  kv_cache::check_written(check, tensors, checked);
  const kv_cache::TokenRows latent = kv_cache::check_token_rows(check, "rows", rows);
  const kv_cache::MlaProblem problem{
      .latent = latent,
      .rope = kv_cache::check_rope(check, tensors, latent, checked.has_rope),
      .cache = checked.cache,
      .slots = kv_cache::check_slots(
          check, rows.device, {tensors.slots, tensors.status, rows.shape[0], checked.slots()}),
      .tokens = static_cast<int>(rows.shape[0]),
      .power_of_two_scales = power_of_two_scales};
  const kv_cache::MlaConfig config{.type = element_of(rows.dtype),
                                   .latent_type = checked.format.latent_type,
                                   .rope_type = checked.format.rope_type,
                                   .group_scales = checked.format.group_scales};
  if (problem.tokens == 0) return;
  if (trace::enabled()) trace::record_append_mla(rows, checked);
  if (rows.device.kind == DeviceKind::kCpu) {
    kv_cache::run_on_cpu(config, problem);
  } else {
    kv_cache::run_on_cuda(rows.device.index, config, problem, stream);
  }
}

}  // namespace pagewarp
