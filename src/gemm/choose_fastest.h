// An estimate of a Hopper product's time, which picks among tiles and numbers of splits.
#pragma once

#include <span>

#include "gemm/formats.h"

namespace pagewarp::gemm {

/// A shape, and the nanoseconds that an H100's SM takes over one of its steps if no load waits for
/// the GPU's memory.
struct Timed {
  Shape shape;
  double step_ns;
};

/// For a shape that was not timed itself: a step takes its products' time, or that of its loads.
Timed timed(const Form& form, const Shape& shape, double multiply_ns);

/// Each has the splits that fill one wave. Of equals it is the first.
const Timed& fastest_tile(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                          std::span<const Timed> tiles);

/// `usual` with the splits that fill one wave, unless more splits or one of `rivals` are estimated
/// to be clearly faster. Then it is the fastest of those.
Proposal fastest(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                 const Timed& usual, std::span<const Timed> rivals = {});

/// For two shapes that hold all the tokens in one tile of the same size. The choice between them is
/// made for a full tile, so that one kernel serves all such numbers of tokens.
Proposal faster_for_one_tile(const Form& form, const Sizes& sizes, const DeviceLimits& limits,
                             const Timed& usual, const Timed& rival);

}  // namespace pagewarp::gemm
