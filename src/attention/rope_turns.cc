#include "attention/rope_turns.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <numbers>

namespace pagewarp::attn {
namespace {

RopeTurns compute_turns(const Rope& rope, int head_dim) {
  RopeTurns result{};
  for (int i = 0; i < head_dim / 2; ++i) {
    const double radians = std::pow(rope.theta, -2.0 * i / head_dim) / rope.scale;
    const double fraction = std::fmod(radians / (2 * std::numbers::pi), 1.0);
    result.turns[i] = static_cast<u32>(std::llround(std::ldexp(fraction, 32)));
  }
  return result;
}

struct Remembered {
  Rope rope;
  int head_dim = 0;
  RopeTurns turns{};
};

}  // namespace

RopeTurns rope_turns(const Rope& rope, int head_dim) {
  // Local and global layers often differ in theta, and a draft model may share the thread.
  thread_local std::array<Remembered, 4> recent;
  thread_local std::size_t computed = 0;
  for (const Remembered& entry : recent) {
    if (entry.head_dim == head_dim && entry.rope.theta == rope.theta &&
        entry.rope.scale == rope.scale) {
      return entry.turns;
    }
  }
  Remembered& oldest = recent[computed++ % recent.size()];
  oldest = {rope, head_dim, compute_turns(rope, head_dim)};
  return oldest.turns;
}

}  // namespace pagewarp::attn
