#include "core/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "core/environment.h"
#include "core/per_process.h"
#include "pagewarp/error.h"

namespace pagewarp {
namespace {

constexpr int kMaxThreads = 1024;

/// One call of parallel_for. It lives on the caller's stack.
struct Job {
  const std::function<void(std::int64_t)>* body;
  std::int64_t count;
  int helpers_wanted;      ///< Guarded by the pool's mutex.
  int helpers_inside = 0;  ///< Likewise.
  std::atomic<std::int64_t> next_index = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;

  void work() {
    try {
      for (std::int64_t index = next_index++; index < count && !failed; index = next_index++) {
        (*body)(index);
      }
    } catch (...) {
      if (!failed.exchange(true)) first_error = std::current_exception();
    }
  }
};

/// A caller works on its own job and waits only for helpers that are already inside it, so a job
/// ends even if every worker is busy elsewhere.
class Pool {
 public:
  void run(Job& job) {
    offer(job);
    job.work();
    std::unique_lock lock(mutex_);
    std::erase(open_jobs_, &job);
    helper_left_.wait(lock, [&] { return job.helpers_inside == 0; });
  }

 private:
  void offer(Job& job) {
    const std::lock_guard lock(mutex_);
    add_workers(job.helpers_wanted);
    open_jobs_.push_back(&job);
    for (int i = 0; i < job.helpers_wanted; ++i) job_offered_.notify_one();
  }

  void add_workers(int total) {
    try {
      for (; workers_ < total; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // The process may start no more threads, so the job makes do with fewer.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_offered_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.helpers_wanted == 0) open_jobs_.erase(open_jobs_.begin());
      ++job.helpers_inside;
      lock.unlock();
      job.work();
      lock.lock();
      if (--job.helpers_inside == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_offered_;
  std::condition_variable helper_left_;
  std::vector<Job*> open_jobs_;
  int workers_ = 0;
};

int allowed_cpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMaxThreads);
}

}  // namespace

int cpu_threads() {
  const std::string setting = environment("PAGEWARP_CPU_THREADS");
  if (setting.empty()) return allowed_cpus();
  int threads = 0;
  const char* end = setting.data() + setting.size();
  if (std::from_chars(setting.data(), end, threads).ptr != end || threads < 1 ||
      threads > kMaxThreads) {
    throw ValueError("PAGEWARP_CPU_THREADS is '" + setting + "'; it must be a number from 1 to " +
                     std::to_string(kMaxThreads));
  }
  return threads;
}

void parallel_for(std::int64_t count, const std::function<void(std::int64_t index)>& body) {
  const auto threads = static_cast<int>(std::clamp<std::int64_t>(count, 1, cpu_threads()));
  Job job{.body = &body, .count = count, .helpers_wanted = threads - 1};
  if (threads == 1) {
    job.work();
  } else {
    per_process<Pool>().run(job);
  }
  if (job.first_error) std::rethrow_exception(job.first_error);
}

void parallel_runs(int count, int step, const std::function<void(int first, int end)>& body) {
  parallel_for((std::int64_t{count} + step - 1) / step, [&](std::int64_t run) {
    const auto first = static_cast<int>(run * step);
    body(first, first + std::min(step, count - first));
  });
}

}  // namespace pagewarp
