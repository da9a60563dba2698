#include "mla/check_cache.h"

#include <cstdint>
#include <string>

#include "attention/row_axes.h"
#include "core/element.h"

namespace pagewarp::mla {
namespace {

constexpr int kGroups = kLatentDim / kScaleGroup;

CacheRows check_rows(const Checker& check, const char* name, const TensorView& tensor) {
  check.rows(name, tensor, 16);
  if (is_empty(tensor)) return {};
  const attn::KvRows rows = attn::rows_of(tensor, {0, 1, attn::RowAxes::kNone});
  return {rows.data, rows.page_stride, rows.slot_stride};
}

/// A tensor with a row for each of `rows`.
CacheRows check_part(const Checker& check, const char* name, const TensorView& tensor,
                     const TensorView& rows, DType dtype, Axis last) {
  check.tensor(name, tensor, rows.device, dtype,
               {{"pages", rows.shape[0]}, {"page_size", rows.shape[1]}, last});
  return check_rows(check, name, tensor);
}

CacheRows shifted(CacheRows rows, int bytes) {
  if (rows.data != nullptr) rows.data += bytes;
  return rows;
}

void refuse_scale(const Checker& check, const char* name, const Scale& scale, const char* reason) {
  if (!is_given(scale)) return;
  check.fail(std::string(name) + " is given, but " + reason + "; it must not be");
}

void check_width(const Checker& check, const MlaCache& cache) {
  const TensorView& rows = cache.rows;
  const std::int64_t width = rows.shape[2];
  if (rows.dtype == DType::kUInt8 ? width != kRecordBytes
                                  : width != kLatentDim && width != kLatentDim + kRopeDim) {
    check.fail("cache.rows has shape " + shape_string(rows) + " and dtype " +
               dtype_name(rows.dtype) +
               "; a row must have 576 channels, or 512 latent ones, or be 656 of uint8");
  }
  if (width != kLatentDim && cache.rope.given()) {
    check.fail("cache.rope is given, but cache.rows has shape " + shape_string(rows) +
               "; it goes only with rows of 512 channels");
  }
}

void add_records(const Checker& check, const MlaCache& cache, DType query_type,
                 CheckedCache& checked) {
  if (query_type != DType::kBFloat16) {
    check.fail_type("cache.rows has records of 656 bytes, which go with bfloat16, not " +
                    std::string(dtype_name(query_type)));
  }
  const char* reason = "records of 656 bytes hold their own scales";
  refuse_scale(check, "cache.latent_scale", cache.latent_scale, reason);
  refuse_scale(check, "cache.rope_scale", cache.rope_scale, reason);
  checked.cache.scales = shifted(checked.cache.latent, kLatentDim);
  checked.cache.rope = shifted(checked.cache.scales, 4 * kGroups);
  checked.format = {Element::kE4M3, Element::kBF16, true};
  checked.has_rope = true;
}

void add_channels(const Checker& check, const MlaCache& cache, CheckedCache& checked) {
  const TensorView& rows = cache.rows;
  const bool joined = rows.shape[2] != kLatentDim;
  checked.format = {element_of(rows.dtype), element_of(rows.dtype), false};
  checked.has_rope = joined || cache.rope.given();
  if (joined) {
    checked.cache.rope = shifted(checked.cache.latent, kLatentDim * dtype_bytes(rows.dtype));
  } else if (cache.rope.given()) {
    checked.cache.rope =
        check_part(check, "cache.rope", cache.rope, rows, rows.dtype, {"channels", kRopeDim});
  }
}

void add_scales(const Checker& check, const MlaCache& cache, CheckedCache& checked) {
  const TensorView& rows = cache.rows;
  if (rows.dtype != DType::kFloat8E4M3) {
    refuse_scale(check, "cache.latent_scale", cache.latent_scale, "the cache is not FP8");
    refuse_scale(check, "cache.rope_scale", cache.rope_scale, "the cache is not FP8");
    return;
  }
  if (!checked.has_rope) {
    refuse_scale(check, "cache.rope_scale", cache.rope_scale, "the cache has no rotary channels");
  }
  checked.cache.rope_scale = check_factor(check, "cache.rope_scale", cache.rope_scale, rows.device);

  const char* name = "cache.latent_scale";
  const Scale& scale = cache.latent_scale;
  if (!scale.tensor.given() || has_one_element(scale.tensor)) {
    checked.cache.latent_scale = check_factor(check, name, scale, rows.device);
    return;
  }
  check.positive(name, scale.value);
  checked.cache.latent_scale.value = scale.value;
  checked.cache.scales =
      check_part(check, name, scale.tensor, rows, DType::kFloat32, {"groups", kGroups});
  checked.format.group_scales = true;
}

}  // namespace

Factor check_factor(const Checker& check, const char* name, const Scale& scale, Device device) {
  check.positive(name, scale.value);
  if (!scale.tensor.given()) return {nullptr, scale.value};
  return {static_cast<const float*>(check.one_element(name, scale.tensor, device, DType::kFloat32)),
          scale.value};
}

CheckedCache check_cache(const Checker& check, const MlaCache& cache, DType query_type,
                         Device device) {
  const TensorView& rows = cache.rows;
  check.tensor("cache.rows", rows, device, {query_type, DType::kFloat8E4M3, DType::kUInt8},
               {{"pages"}, {"page_size"}, {"width"}});
  check_width(check, cache);
  check.range("the page count of cache.rows", rows.shape[0], 0, attn::kMaxKvLen);
  check.range("the page size of cache.rows", rows.shape[1], 1, attn::kMaxKvLen);

  CheckedCache checked{};
  checked.cache.latent = check_rows(check, "cache.rows", rows);
  checked.cache.latent_scale = checked.cache.rope_scale = {nullptr, 1};
  checked.cache.pages = static_cast<int>(rows.shape[0]);
  checked.cache.page_size = Divisor::of(static_cast<int>(rows.shape[1]));
  if (rows.dtype == DType::kUInt8) {
    add_records(check, cache, query_type, checked);
  } else {
    add_channels(check, cache, checked);
    add_scales(check, cache, checked);
  }
  return checked;
}

}  // namespace pagewarp::mla
