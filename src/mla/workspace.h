// Where the schedule and the partial results lie in a workspace.
#pragma once

#include <cstddef>

#include "mla/choose.h"
#include "mla/kernels/schedule_args.h"
#include "pagewarp/mla.h"

namespace pagewarp::mla {

/// The lists come first, and the partial results straight after them.
std::size_t list_bytes(const MlaSpec& spec, const Choice& choice);
std::size_t partial_bytes(const Choice& choice);

ScheduleLists lay_out_lists(const MlaSpec& spec, const Choice& choice, void* memory);
Partials lay_out_partials(const Choice& choice, void* memory);

}  // namespace pagewarp::mla
