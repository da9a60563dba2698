// The threads that run CPU operations and compile kernels.
#pragma once

#include <cstdint>
#include <functional>

namespace pagewarp {

/// PAGEWARP_CPU_THREADS as it is set now, else the number of CPUs that this thread may run on.
/// Throws ValueError if the variable is not a number from 1 to 1024.
int cpu_threads();

/// Calls `body` for each index in [0, count) on at most `cpu_threads()` threads, the caller among
/// them. Indices are handed out one at a time, in rising order. After an exception no more are
/// handed out, and the first exception is rethrown once the calls under way have ended.
///
/// It may be called from many threads, from inside `body`, and in the child of a fork.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t index)>& body);

/// The same for runs of up to `step` indices: it calls `body(first, end)`.
void parallel_runs(int count, int step, const std::function<void(int first, int end)>& body);

}  // namespace pagewarp
