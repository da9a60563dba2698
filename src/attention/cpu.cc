#include "attention/cpu.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "attention/cpu_task.h"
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
      : element_(spec.dtype == DType::kFloat16 ? Element::kF16 : Element::kBF16),
        head_dim_(spec.head_dim) {}

  void schedule(const BatchIndex& batch, Visibility /*hint*/, Stream /*stream*/) override {
    requests_.clear();
    u32 faults = 0;
    int claimed_tokens = 0;
    for (int b = 0; b < batch.requests; ++b) {
      const Request request = read_request(batch, b, [](const int* at) { return *at; }, faults);
      if (request.query_len == 0) continue;
      if (request.query_start < claimed_tokens) {
        faults |= kBadQueryRange;
      } else {
        requests_.push_back(request);
      }
      claimed_tokens = std::max(claimed_tokens, request.query_start + request.query_len);
    }
    faults_ |= faults;
  }

  void run(const Problem& problem, Stream /*stream*/) override {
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
    for (const Request& scheduled : requests_) {
      const Request request = problem.bound(scheduled, faults);
      const int rows = request.query_len * problem.group.value;
      // Last rows first: they see the most keys, and threads should end on short tasks.
      for (int tile = ceil_div(rows, cpu::kTaskRows) - 1; tile >= 0; --tile) {
        const int first_row = tile * cpu::kTaskRows;
        tasks.push_back({.element = element_,
                         .head_dim = head_dim_,
                         .request = request,
                         .kv_head = 0,
                         .first_row = first_row,
                         .rows = std::min(cpu::kTaskRows, rows - first_row)});
      }
    }
    faults_ |= faults;
    return tasks;
  }

  Element element_;
  int head_dim_;
  Attend attend_ = widest_attend();
  std::vector<Request> requests_;
  std::atomic<u32> faults_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const AttentionSpec& spec) {
  return std::make_unique<CpuBackend>(spec);
}

}  // namespace pagewarp::attn
