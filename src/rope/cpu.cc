#include "rope/cpu.h"

#include <array>
#include <cmath>

#include "core/float_formats.h"
#include "core/host_memory.h"
#include "core/threads.h"
#include "kv_cache/cpu.h"
#include "kv_cache/slots.h"

namespace pagewarp::rope {
namespace {

constexpr int kTaskTokens = 8;

/// The rotation of one token's heads.
class Rotation {
 public:
  Rotation(const Config& config, const HostArgs& args, int token) : config_(config) {
    const Problem& problem = args.problem;
    const i64 position = problem.positions.of(token, kLoad);
    if (config.table) {
      widen_row(config.table_type, problem.table.nearest_row(position), config.rotary_dim,
                cos_sin_.data());
      if (!problem.table.has(position)) report(problem.status, kBadPosition);
      return;
    }
    for (int i = 0; i < config.pairs(); ++i) {
      const double angle = phase_of(position, args.turns[i]) * kRadiansPerPhase;
      cos_sin_[i] = static_cast<float>(std::cos(angle));
      cos_sin_[config.pairs() + i] = static_cast<float>(std::sin(angle));
    }
  }

  void apply(const u8* in, u8* out, Element out_type, float scale) const {
    std::array<float, kMaxHeadDim> values;
    widen_row(config_.type, in, config_.head_dim, values.data());
    const int pairs = config_.pairs();
    for (int i = 0; i < pairs; ++i) {
      float& a = values[config_.interleaved ? 2 * i : i];
      float& b = values[config_.interleaved ? (2 * i) + 1 : pairs + i];
      const float turned = (a * cos_sin_[i]) - (b * cos_sin_[pairs + i]);
      b = (b * cos_sin_[i]) + (a * cos_sin_[pairs + i]);
      a = turned;
    }
    if (is_fp8(out_type)) {
      for (int i = 0; i < config_.head_dim; ++i) values[i] /= scale;
    }
    narrow_row(out_type, values.data(), config_.head_dim, out);
  }

  void apply(const Heads& heads, int token, Element out_type) const {
    if (heads.out.data == nullptr) return;
    const float scale = heads.scale.of(0, 0, 0, kLoad);
    for (int head = 0; head < heads.heads.value; ++head) {
      apply(heads.in.row(token, head), heads.out.row(token, head), out_type, scale);
    }
  }

 private:
  const Config& config_;
  std::array<float, kMaxHeadDim> cos_sin_;
};

void append(const Config& config, const HostArgs& args) {
  const kv_cache::Problem& cache = args.problem.cache;
  const kv_cache::Config cache_config{config.type, config.cache_type, config.head_dim,
                                      config.value_dim, config.compute_scales};
  const int heads = cache.heads.value;
  kv_cache::for_each_slot(cache.slots, cache.rows / heads, heads, [&](int token, int slot) {
    const Rotation rotation(config, args, token);
    std::array<u8, sizeof(u16) * kMaxHeadDim> key;
    for (int head = 0; head < heads; ++head) {
      const kv_cache::Place place = cache.place_of(slot, head);
      rotation.apply(cache.k.source.row(token, head), key.data(), config.type, 1);
      kv_cache::write_row(cache_config, cache.k, config.head_dim, key.data(), place);
      kv_cache::write_row(cache_config, cache.v, config.value_dim, cache.v.source.row(token, head),
                          place);
    }
  });
}

}  // namespace

void run_on_cpu(const Config& config, const HostArgs& args) {
  if (config.appends()) append(config, args);  // First, as the keys may then change in place.
  const Problem& problem = args.problem;
  const Heads& any = problem.q.rows > 0 ? problem.q : problem.k;
  parallel_runs(any.rows / any.heads.value, kTaskTokens, [&](int first, int end) {
    for (int token = first; token < end; ++token) {
      const Rotation rotation(config, args, token);
      rotation.apply(problem.q, token, config.q_out_type);
      rotation.apply(problem.k, token, config.k_out_type);
    }
  });
}

}  // namespace pagewarp::rope
