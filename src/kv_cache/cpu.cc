#include "kv_cache/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "kv_cache/cpu_quantise.h"
#include "kv_cache/slots.h"

namespace pagewarp::kv_cache {
namespace {

float compute_scale(Element cache_type, std::span<const float> values) {
  float magnitude = 0;
  for (const float value : values) magnitude = std::max(magnitude, std::abs(value));
  return fitting_scale(magnitude, cache_type == Element::kE4M3 ? kLargestFinite<Element::kE4M3>
                                                               : kLargestFinite<Element::kE5M2>);
}

}  // namespace

void write_row(const Config& config, const Side& side, int dim, const u8* source, Place place) {
  if (!config.quantises()) {
    std::memmove(place.in(side.cache), source, dim * element_bytes(config.type));
    return;
  }
  std::array<float, kMaxDim> buffer;
  const std::span<float> values = std::span(buffer).first(dim);
  widen_row(config.type, source, dim, values.data());
  if (config.compute_scales) {
    *reinterpret_cast<float*>(place.in(side.scales.entries)) =
        compute_scale(config.cache_type, values);
  }
  const float scale = side.scales.of(place.page, place.slot, place.head, kLoad);
  store_scaled(config.cache_type, values, scale, place.in(side.cache));
}

void run_on_cpu(const Config& config, const Problem& problem) {
  const int heads = problem.heads.value;
  for_each_slot(problem.slots, problem.rows / heads, heads, [&](int token, int slot) {
    for (int head = 0; head < heads; ++head) {
      const Place place = problem.place_of(slot, head);
      write_row(config, problem.k, config.head_dim, problem.k.source.row(token, head), place);
      write_row(config, problem.v, config.value_dim, problem.v.source.row(token, head), place);
    }
  });
}

}  // namespace pagewarp::kv_cache
