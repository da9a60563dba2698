#include "machine/scheduler.h"

#include <bit>
#include <cstring>
#include <map>
#include <utility>

namespace pagewarp::sim {
namespace {

constexpr int kTurnsPerWeighting = 256;  // On average.
constexpr int kWeightOctaves = 12;

Scheduler* running = nullptr;

/// Stacks are reused by every cluster, since one runs at a time.
Fiber& fiber_of(int rank, int thread) {
  static std::array<std::array<Fiber, std::size_t{kMaxWarps} * kLanes>, kMaxClusterBlocks> fibers;
  return fibers[rank][thread];
}

}  // namespace

Scheduler::Scheduler(int threads, int rank, Random& random, std::function<void()> body)
    : random_(random),
      threads_(threads),
      warps_(ceil_div(threads, kLanes)),
      live_warps_(warp_count()),
      live_threads_(threads),
      body_(std::move(body)) {
  for (int index = 0; index < threads; ++index) {
    Thread& thread = threads_[index];
    thread.index = index;
    thread.fiber = &fiber_of(rank, index);
    thread.fiber->reset(&thread_main);
    Warp& warp = warps_[thread.warp()];
    warp.live |= 1U << thread.lane();
    warp.runnable = warp.live;
  }
  draw_weights();
}

bool Scheduler::take_turn() {
  const int warp = pick_warp();
  if (warp < 0) return false;
  running = this;
  turn_warp_ = &warps_[warp];
  turn_threads_ = &threads_[static_cast<std::size_t>(warp) * kLanes];
  turn_lanes_ = turn_warp_->runnable;
  turn_ascends_ = random_.one_in(2);
  host_.switch_to(next_in_turn());
  if (!report_.empty()) throw Fault(report_);
  return true;
}

void Scheduler::thread_main() {
  Scheduler& self = *running;
  self.run_body();
  const Thread& thread = *self.current_;
  Warp& warp = self.warps_[thread.warp()];
  warp.live &= ~(1U << thread.lane());
  warp.runnable &= warp.live;
  --self.live_threads_;
  if (warp.live == 0) --self.live_warps_;
  thread.fiber->exit_to(self.next_in_turn());
}

void Scheduler::run_body() {
  try {
    body_();
  } catch (const std::exception& error) {
    report_ = text("thread ", current_->index, ", ", current_->instruction, " at ", current_->site,
                   ": ", error.what());
    turn_lanes_ = 0;
  }
}

void Scheduler::sleep(WaitList& list, const Explanation& waits_for) {
  Thread& thread = *current_;
  list[thread.warp()] |= 1U << thread.lane();
  warps_[thread.warp()].runnable &= ~(1U << thread.lane());
  thread.waits_for = &waits_for;
  yield();
  thread.waits_for = nullptr;
}

void Scheduler::wake(WaitList& list) {
  for (int warp = 0; warp < warp_count(); ++warp) warps_[warp].runnable |= list[warp];
  list = {};
}

void Scheduler::linger() {
  Warp& warp = warps_[current_->warp()];
  warp.lingering |= 1U << current_->lane();
  warp.runnable &= ~warp.lingering;
  yield();
}

bool Scheduler::wake_lingering_warp() {
  const int first = random_.below(warp_count());
  for (int step = 0; step < warp_count(); ++step) {
    Warp& warp = warps_[(first + step) % warp_count()];
    if (warp.lingering == 0) continue;
    warp.runnable |= warp.lingering;
    warp.lingering = 0;
    return true;
  }
  return false;
}

void Scheduler::check_not_diverged() const {
  const Thread& other = turn_threads_[std::countr_zero(turn_warp_->converging)];
  if (std::strcmp(other.instruction, current_->instruction) == 0) return;
  fail("the warp has diverged: thread ", other.index, " is in ", other.instruction, " at ",
       other.site);
}

void Scheduler::draw_weights() {
  for (Warp& warp : warps_) warp.weight = 1 << random_.below(kWeightOctaves);
}

int Scheduler::pick_warp() {
  if (random_.one_in(kTurnsPerWeighting)) draw_weights();
  int total = 0;
  for (const Warp& warp : warps_) total += warp.runnable != 0 ? warp.weight : 0;
  if (total == 0) return -1;
  int ticket = random_.below(total);
  for (int index = 0;; ++index) {
    ticket -= warps_[index].runnable != 0 ? warps_[index].weight : 0;
    if (ticket < 0) return index;
  }
}

std::string Scheduler::describe_lane(int warp, int lane) const {
  if ((warps_[warp].live >> lane & 1) == 0) return "ended";
  const Thread& thread = threads_[warp * kLanes + lane];
  return text(thread.instruction, " at ", thread.site, " waits for ",
              thread.waits_for != nullptr ? (*thread.waits_for)() : "the other lanes of its warp");
}

std::string Scheduler::describe_warp(int warp) const {
  std::map<std::string, int> lanes_in_state;
  for (int lane = 0; lane < kLanes; ++lane) ++lanes_in_state[describe_lane(warp, lane)];
  std::string lines;
  for (const auto& [state, lanes] : lanes_in_state) {
    lines += text("\n  warp ", warp, lanes < kLanes ? text(" (", lanes, " of 32 lanes)") : "", ": ",
                  state);
  }
  return lines;
}

std::string Scheduler::describe() const {
  std::string report;
  for (int warp = 0; warp < warp_count(); ++warp) report += describe_warp(warp);
  return report;
}

}  // namespace pagewarp::sim
