#include "core/threads.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "pagewarp/error.h"
#include "support/scoped_variable.h"
#include "support/thrown.h"

namespace pagewarp::test {
namespace {

constexpr int kThreads = 4;

class ParallelFor : public testing::Test {
  ScopedVariable threads_{"PAGEWARP_CPU_THREADS", std::to_string(kThreads)};
};

/// It returns only if kThreads calls are under way at once.
void meet_on_all_threads() {
  std::latch everyone(kThreads);
  parallel_for(kThreads, [&](std::int64_t) { everyone.arrive_and_wait(); });
}

TEST_F(ParallelFor, VisitsEachIndexOnce) {
  for (const int count : {0, 1, 3, 10000}) {
    std::vector<int> visits(count);
    parallel_for(count, [&](std::int64_t index) { ++visits.at(index); });
    EXPECT_EQ(visits, std::vector<int>(count, 1));
  }
  parallel_for(-1, [](std::int64_t) { FAIL(); });
}

TEST_F(ParallelFor, KeepsToTheLimitAfterThePoolHasGrown) {
  meet_on_all_threads();
  const ScopedVariable fewer("PAGEWARP_CPU_THREADS", "2");
  std::mutex mutex;
  std::set<std::thread::id> seen;
  parallel_for(100, [&](std::int64_t) {
    usleep(100);
    const std::lock_guard lock(mutex);
    seen.insert(std::this_thread::get_id());
  });
  EXPECT_LE(seen.size(), 2U);
}

TEST_F(ParallelFor, AWorkersExceptionReachesTheCallerOnceAllCallsHaveEnded) {
  const auto caller = std::this_thread::get_id();
  std::latch everyone(kThreads);
  std::atomic<int> ended = 0;
  const auto body = [&](std::int64_t index) {
    everyone.arrive_and_wait();
    usleep(static_cast<useconds_t>(2000 * index));
    ++ended;
    if (std::this_thread::get_id() != caller) throw TypeError("from a worker");
  };
  EXPECT_EQ(thrown<TypeError>([&] { parallel_for(kThreads, body); }), "from a worker");
  EXPECT_EQ(ended, kThreads);
  meet_on_all_threads();
}

TEST_F(ParallelFor, ServesManyCallersAndNestedCalls) {
  std::atomic<int> calls = 0;
  const auto nest = [&] {
    parallel_for(20, [&](std::int64_t) { parallel_for(50, [&](std::int64_t) { ++calls; }); });
  };
  {
    std::vector<std::jthread> callers(8);
    for (std::jthread& caller : callers) caller = std::jthread(nest);
  }
  EXPECT_EQ(calls, 8 * 20 * 50);
}

TEST_F(ParallelFor, HasWorkersInTheChildOfAFork) {
  meet_on_all_threads();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);
    meet_on_all_threads();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(CpuThreads, FollowTheAffinityMask) {
  const ScopedVariable unset("PAGEWARP_CPU_THREADS", "");
  std::jthread([] {
    cpu_set_t one_cpu{};
    CPU_SET(sched_getcpu(), &one_cpu);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one_cpu), &one_cpu), 0);
    EXPECT_EQ(cpu_threads(), 1);
  }).join();
}

TEST(CpuThreads, RefuseABadSetting) {
  for (const char* setting : {"0", "-2", "four", "4x", "1025", "99999999999999999999"}) {
    const ScopedVariable variable("PAGEWARP_CPU_THREADS", setting);
    EXPECT_THROW(cpu_threads(), ValueError) << setting;
  }
}

}  // namespace
}  // namespace pagewarp::test
