// Each mistake must show under every seed, and the kernels must be right without one.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "sim/tests/outcomes.h"
#include "support/scoped_variable.h"

namespace pagewarp::test {
namespace {

using enum Mistake;
using testing::ContainsRegex;

constexpr int kSeeds = 8;

void expect(Mistake mistake, const std::string& pattern, std::string (*run)(Mistake)) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const ScopedVariable variable("PAGEWARP_SIM_SEED", std::to_string(seed));
    EXPECT_THAT(run(mistake), ContainsRegex(pattern))
        << "mistake " << static_cast<int>(mistake) << ", seed " << seed;
  }
}

void expect_reverse(Mistake mistake, const std::string& pattern) {
  expect(mistake, pattern, [](Mistake made) { return reverse_outcome(made); });
}

void expect_pipeline(Mistake mistake, const std::string& pattern) {
  expect(mistake, pattern, [](Mistake made) { return pipeline_outcome(made); });
}

void expect_relay(Mistake mistake, const std::string& pattern) {
  expect(mistake, pattern,
         [](Mistake made) { return pipeline_outcome(made, load(relay_source())); });
}

TEST(Mistakes, NoneGivesTheRightAnswer) {
  expect_reverse(kNone, kRight);
  expect_pipeline(kNone, kRight);
  expect_relay(kNone, kRight);
  expect(kNone, kRight, greet_outcome);
}

TEST(Mistakes, MissingWaitForCopies) {
  expect_reverse(kNoCopyWait, kWrong);
  expect_reverse(kCopyWaitOneGroupShort, kWrong);
  expect_reverse(kNoCommit, kWrong);
}

TEST(Mistakes, MissingBarrier) { expect_reverse(kNoBarrier, kWrong); }

TEST(Mistakes, WrongBarrierCount) {
  expect_reverse(kBarrierCountTooHigh,
                 "deadlock\n  warp 0: sync_named at kernels/mistakes.cuh:[0-9]+ waits for barrier "
                 "1, which has 64 of 96 threads\n.*warp 3: .* barrier 2");
  expect_reverse(kBarrierCountTooLow, kWrong);
  expect_reverse(kBarrierCountsDiffer, "wrong barrier count: .* an earlier one gave");
  expect_reverse(kBarrierCountNotWholeWarps, "wrong barrier count: 63");
}

TEST(Mistakes, LanesThatDoNotMeet) {
  expect_reverse(kLaneLeavesEarly,
                 "deadlock.*warp 0 \\(1 of 32 lanes\\): ended.*the other lanes of its warp");
  expect_reverse(kLaneDiverges, "the warp has diverged");
}

TEST(Mistakes, BadSharedAccess) {
  expect_reverse(
      kSharedPastEnd,
      "kernel reverse, block [0-9]+: thread 7, load_shared at kernels/mistakes.cuh:[0-9]+: shared "
      "access out of bounds: 16 bytes at offset 4096, and the block has 4096");
  expect_reverse(kSharedWithoutBase, "shared access out of bounds: 16 bytes at offset -");
  expect_reverse(kSharedMisaligned, "misaligned shared access");
  expect_reverse(kSharedNeverWritten, kWrong);
}

TEST(Mistakes, BadGlobalAccess) {
  expect_reverse(kGlobalLoadPastEnd,
                 "block 15: thread 127, copy_async at .*: global access out of bounds: 16 bytes at "
                 "offset 32768 of an allocation of 32768");
  expect_reverse(kGlobalStorePastEnd, "block 15: thread 127, store_global .* out of bounds");
  expect_reverse(kGlobalMisaligned, "block 0: thread 0, .* misaligned global access");
}

TEST(Mistakes, BadPrefetch) {
  expect_reverse(kPrefetchPastEnd, "block 15: thread 127, prefetch_line .* out of bounds");
}

TEST(Mistakes, BadRunOfBytes) {
  expect_relay(kRunPastEnd, "tma_copy .* out of bounds");
  expect_relay(kRunOfOddSize, "tma_copy .* a positive multiple of 16");
}

TEST(Mistakes, MisusedArrivalAfterCopies) {
  expect_relay(kPlainArrival, kWrong);
  expect_relay(kNoFenceAfterLanding, "wrote with no fence_async_proxy since");
  expect_relay(kFenceBeforeLanding, "wrote with no fence_async_proxy since");
  expect_relay(kArrivalNeverAwaited, "the block ended with this arrival pending");
}

TEST(Mistakes, MisusedMbarrier) {
  expect_pipeline(kNoMbarrierInit, "is not initialised");
  expect_pipeline(kMbarrierCountTooHigh,
                  "deadlock.*mbarrier_wait .* offset 16392, which lacks 1 of 129 arrivals");
  expect_pipeline(kTooManyBytesExpected, "deadlock.*lacks 0 of 1 arrivals and 16 bytes");
  expect_pipeline(kExtraArrival, "one arrival too many");
}

TEST(Mistakes, MissingWaitOnAnMbarrier) {
  expect_pipeline(kLateFullWait, "lost an operand: shared offset [0-9]+ changed");
  expect_pipeline(kNoEmptyWait, "one arrival too many|before any wait has seen");
  expect_pipeline(kPhaseNeverAwaited, "phase 1 .* before any wait has seen the last phase end");
  expect_pipeline(kTmaNeverAwaited, "tma_load at .*: the block ended with this copy pending");
}

TEST(Mistakes, BadTma) {
  expect_pipeline(kTmaMisaligned, "tma_load .* offset 64 is not a multiple of 128");
  expect_pipeline(kTensorMapCopied, "not among the kernel's arguments");
}

TEST(Mistakes, MissingWaitForWgmma) {
  expect_pipeline(kReadBeforeWgmmaWait, kWrong);
  expect_pipeline(kWgmmaNeverAwaited, "wgmma at .*: the thread ended with this product pending");
  expect_pipeline(kEarlyRelease, "lost an operand: shared offset [0-9]+ changed");
  expect_pipeline(kOperandRegistersReused, "its A registers changed");
}

TEST(Mistakes, MissingFence) {
  expect_pipeline(kNoWgmmaFence, "no wgmma_fence");
  expect_pipeline(kNoProxyFence, "wrote with no fence_async_proxy since");
}

TEST(Mistakes, WrongSwizzle) { expect_pipeline(kWrongSwizzle, kWrong); }

TEST(Mistakes, BadDescriptor) {
  expect_pipeline(kDescriptorsDiffer, "the warpgroup disagrees");
  expect_pipeline(kDescriptorPastEnd, "wgmma at .* shared access out of bounds");
}

TEST(Mistakes, MisusedCluster) {
  expect(kNoClusterSync, "mbarrier_arrive_in .* is not initialised", greet_outcome);
  expect(kBlockLeavesEarly, "the block of rank [01] has ended", greet_outcome);
  expect(kRankPastCluster, "no rank 2 in a cluster of 2", greet_outcome);
  expect(kNoGreeting, "deadlock.*lacks 128 of 128.*\nblock [0-9]+: deadlock", greet_outcome);
}

TEST(Mistakes, BadSparsePositions) {
  expect(kPositionsDescend, "row 0, columns 8 to 11 are 0x1, which do not ascend", greet_outcome);
  expect(kSparseLeftRunning, "leaves a sparse product running", greet_outcome);
}

TEST(Mistakes, RegistersOverBudget) {
  expect_pipeline(
      kTooManyRegisters,
      "deadlock.*grow_registers .* 96 more registers a thread, and the block has 64 to spare");
}

}  // namespace
}  // namespace pagewarp::test
