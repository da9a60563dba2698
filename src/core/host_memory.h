// How CPU paths reach the memory that kernels reach with instructions of their own.
#pragma once

#include <atomic>

#include "pagewarp/error.h"

namespace pagewarp {

/// The `load` of the headers that are shared with kernels.
inline constexpr auto kLoad = [](const auto* address) { return *address; };

/// Sets bits of a status, which may be null, from any thread.
inline void report(Status* status, Status faults) {
  if (status != nullptr) std::atomic_ref(*status) |= faults;
}

}  // namespace pagewarp
