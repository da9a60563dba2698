#include "rope/turns.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>

namespace pagewarp::rope {
namespace {

struct Remembered {
  Rope rope;
  std::optional<RopeRamp> ramp;
  int pairs = 0;
  Turns turns{};
};

u64 turns_of_pair(const Rope& rope, const std::optional<RopeRamp>& ramp, double depth) {
  const double unscaled = std::pow(rope.theta, -depth) / (2 * std::numbers::pi);
  double kept = 0;
  if (ramp) {
    const double turns = unscaled * ramp->context;
    kept = turns >= ramp->high  ? 1
           : turns <= ramp->low ? 0
                                : (turns - ramp->low) / (ramp->high - ramp->low);
  }
  const double turns = unscaled * (kept + ((1 - kept) / rope.scale));
  return static_cast<u64>(std::ldexp(std::fmod(turns, 1.0), 64));
}

}  // namespace

const Turns& turns_of(const Rope& rope, const std::optional<RopeRamp>& ramp, int pairs) {
  // Local and global layers often differ in theta, and a draft model may share the thread.
  thread_local std::array<Remembered, 4> recent;
  thread_local std::size_t computed = 0;
  for (const Remembered& entry : recent) {
    if (entry.pairs == pairs && entry.rope.theta == rope.theta && entry.rope.scale == rope.scale &&
        entry.ramp == ramp) {
      return entry.turns;
    }
  }
  Remembered& oldest = recent[computed++ % recent.size()];
  oldest = {rope, ramp, pairs, {}};
  for (int i = 0; i < pairs; ++i) {
    oldest.turns[i] = turns_of_pair(rope, ramp, static_cast<double>(i) / pairs);
  }
  return oldest.turns;
}

}  // namespace pagewarp::rope
