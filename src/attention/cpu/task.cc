// Builds the CPU routine once for each instruction set. Everything that it includes comes first,
// outside the target regions, so that no shared inline function is given wider instructions.
#include "attention/cpu/task.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <memory>
#include <numbers>
#include <span>

#include "core/float_formats.h"

#define PW_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define PW_BEGIN_TARGET(features) \
  PW_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PW_END_TARGET PW_PRAGMA(clang attribute pop)
#else
#define PW_BEGIN_TARGET(features) PW_PRAGMA(GCC push_options) PW_PRAGMA(GCC target(features))
#define PW_END_TARGET PW_PRAGMA(GCC pop_options)
#endif

namespace pagewarp::attn::cpu {
namespace {

namespace portable {
constexpr int kLanes = 4;
#include "attention/cpu/routine.inc"
}  // namespace portable

#ifdef __x86_64__
PW_BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8;
#include "attention/cpu/routine.inc"  // NOLINT(readability-duplicate-include)
}  // namespace avx2
PW_END_TARGET

PW_BEGIN_TARGET("avx2,fma,avx512f")
namespace avx512 {
constexpr int kLanes = 16;
#include "attention/cpu/routine.inc"  // NOLINT(readability-duplicate-include)
}  // namespace avx512
PW_END_TARGET
#endif

}  // namespace

u32 attend_portable(const Problem& problem, const Task& task) {
  return portable::attend(problem, task);
}

#ifdef __x86_64__
u32 attend_avx2(const Problem& problem, const Task& task) { return avx2::attend(problem, task); }

u32 attend_avx512(const Problem& problem, const Task& task) {
  return avx512::attend(problem, task);
}
#endif

}  // namespace pagewarp::attn::cpu
