// Where the schedule and the partial results lie in a workspace.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "mla/choose.h"
#include "mla/kernels/schedule_args.h"
#include "pagewarp/mla.h"

namespace pagewarp::mla {

/// The lists come first, and the partial results straight after them.
ScheduleLists lay_out_lists(const MlaSpec& spec, const Choice& choice, Arena& arena);
Partials lay_out_partials(const Choice& choice, Arena& arena);

std::size_t partial_bytes(const Choice& choice);

}  // namespace pagewarp::mla
