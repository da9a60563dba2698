// Appending to the caches of MLA and the indexer on the CPU.
#include <array>
#include <bit>
#include <cstring>
#include <span>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "kv_cache/cpu.h"
#include "kv_cache/cpu_quantise.h"
#include "kv_cache/kernels/quantise.h"
#include "kv_cache/slots.h"

namespace pagewarp::kv_cache {
namespace {

template <int kChannels>
std::array<float, kChannels> widened(Element type, const u8* row) {
  std::array<float, kChannels> values;
  widen_row(type, row, kChannels, values.data());
  return values;
}

/// Copies the channels, or quantises them all with one scale.
template <int kChannels>
void write_part(Element type, const u8* source, Element cache_type, u8* target,
                const mla::Factor& scale) {
  if (type == cache_type) {
    std::memmove(target, source, kChannels * element_bytes(type));
    return;
  }
  auto values = widened<kChannels>(type, source);
  store_scaled(Element::kE4M3, values, scale.get(kLoad), target);
}

void write_groups(Element type, const MlaProblem& problem, int token, MlaPlace place) {
  auto values = widened<mla::kLatentDim>(type, problem.latent.row(token));
  auto* scales = reinterpret_cast<float*>(place.in(problem.cache.scales));
  for (int first = 0; first < mla::kLatentDim; first += mla::kScaleGroup) {
    const auto group = std::span(values).subspan(first, mla::kScaleGroup);
    const float scale =
        rounded_scale(mla_scale(largest_finite_magnitude(group)), problem.power_of_two_scales);
    scales[first / mla::kScaleGroup] = scale;
    store_scaled(Element::kE4M3, group, scale, place.in(problem.cache.latent) + first);
  }
}

void write_fp4(std::span<const float> values, IndexerPlace place) {
  for (int first = 0; first < indexer::kChannels; first += kFp4Group) {
    const float magnitude = largest_finite_magnitude(values.subspan(first, kFp4Group));
    const float scale = rounded_scale(indexer_scale(magnitude, true), true);
    place.scales[first / kFp4Group] = ue8m0_code(std::bit_cast<u32>(scale));
    for (int i = first; i < first + kFp4Group; i += 2) {
      place.data[i / 2] =
          static_cast<u8>(e2m1_code(values[i] / scale) | (e2m1_code(values[i + 1] / scale) << 4));
    }
  }
}

}  // namespace

void run_on_cpu(const MlaConfig& config, const MlaProblem& problem) {
  const mla::Cache& cache = problem.cache;
  for_each_slot(problem.slots, problem.tokens, 1, [&](int token, int slot) {
    const MlaPlace place = problem.place_of(slot);
    if (config.group_scales) {
      write_groups(config.type, problem, token, place);
    } else {
      write_part<mla::kLatentDim>(config.type, problem.latent.row(token), config.latent_type,
                                  place.in(cache.latent), cache.latent_scale);
    }
    if (problem.rope.data == nullptr) return;
    write_part<mla::kRopeDim>(config.type, problem.rope.row(token), config.rope_type,
                              place.in(cache.rope), cache.rope_scale);
  });
}

void run_on_cpu(const IndexerConfig& config, const IndexerProblem& problem) {
  for_each_slot(problem.slots, problem.tokens, 1, [&](int token, int slot) {
    auto values = widened<indexer::kChannels>(config.type, problem.k.row(token));
    const IndexerPlace place = problem.place_of(slot);
    if (config.fp4) {
      write_fp4(values, place);
      return;
    }
    const float scale = rounded_scale(indexer_scale(largest_finite_magnitude(values), false),
                                      problem.power_of_two_scales);
    std::memcpy(place.scales, &scale, sizeof(scale));
    store_scaled(Element::kE4M3, values, scale, place.data);
  });
}

}  // namespace pagewarp::kv_cache
