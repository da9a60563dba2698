#include "attention/cpu.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "attention/cpu/task.h"
#include "attention/cpu_requests.h"
#include "core/element.h"
#include "core/host_memory.h"
#include "core/threads.h"

namespace pagewarp::attn {
namespace {

using Attend = u32 (*)(const Problem&, const cpu::Task&);

Attend widest_attend() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? cpu::attend_avx512 : cpu::attend_avx2;
  }
#endif
  return cpu::attend_portable;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const AttentionSpec& spec)
      : formats_{.q = element_of(spec.dtype),
                 .kv = element_of(spec.kv_dtype.value_or(spec.dtype)),
                 .out = element_of(spec.out_dtype.value_or(spec.dtype)),
                 .head_dim = spec.head_dim,
                 .value_dim = spec.value_dim} {}

  void schedule(const BatchIndex& batch, Visibility /*hint*/, Stream /*stream*/) override {
    u32 faults = 0;
    requests_ = kept_requests(batch, faults);
    faults_ |= faults;
  }

  void run(const Problem& problem, const AttentionVariant* /*variant*/,
           Stream /*stream*/) override {
    const std::vector<cpu::Task> tasks = tasks_of_first_head(problem);
    if (tasks.empty()) return;
    parallel_for(std::ssize(tasks) * problem.kv_heads, [&](std::int64_t index) {
      cpu::Task task = tasks[index / problem.kv_heads];
      task.kv_head = static_cast<int>(index % problem.kv_heads);
      faults_ |= attend_(problem, task);
    });
  }

  Status take_status(Stream /*stream*/) override { return faults_.exchange(0); }

 private:
  std::vector<cpu::Task> tasks_of_first_head(const Problem& problem) {
    std::vector<cpu::Task> tasks;
    u32 faults = 0;
    for (const auto& [scheduled, index] : requests_) {
      const Request request = problem.bound(problem.features, scheduled, index, kLoad, faults);
      const int rows = request.query_len * problem.group.value;
      // Last rows first: they see the most keys, and threads should end on short tasks.
      for (int tile = ceil_div(rows, cpu::kTaskRows) - 1; tile >= 0; --tile) {
        const int first_row = tile * cpu::kTaskRows;
        tasks.push_back({.formats = formats_,
                         .request = request,
                         .request_index = index,
                         .kv_head = 0,
                         .first_row = first_row,
                         .rows = std::min(cpu::kTaskRows, rows - first_row)});
      }
    }
    faults_ |= faults;
    return tasks;
  }

  cpu::RowFormats formats_;
  Attend attend_ = widest_attend();
  std::vector<KeptRequest> requests_;
  std::atomic<u32> faults_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const AttentionSpec& spec) {
  return std::make_unique<CpuBackend>(spec);
}

}  // namespace pagewarp::attn
