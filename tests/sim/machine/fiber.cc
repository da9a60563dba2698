#include "machine/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "machine/fault.h"

#if defined(__SANITIZE_ADDRESS__)
#define PAGEWARP_SIM_ASAN 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define PAGEWARP_SIM_ASAN 1
#endif
#endif

#ifdef PAGEWARP_SIM_ASAN
#include <sanitizer/asan_interface.h>
#endif

#ifdef PAGEWARP_SIM_OWN_SWITCH
// swapcontext makes a system call, and a kernel switches at every warp-wide instruction.
extern "C" void pagewarp_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl pagewarp_switch_stack
  .hidden pagewarp_switch_stack
  .type pagewarp_switch_stack, @function
pagewarp_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .size pagewarp_switch_stack, . - pagewarp_switch_stack
  .popsection
)");
#endif

namespace pagewarp::sim {
namespace {

constexpr std::size_t kGuardBytes = std::size_t{64} << 10;
constexpr std::size_t kMappingBytes = kGuardBytes + (std::size_t{256} << 10);

// The two ends of the switch in progress. One launch runs at a time.
Fiber* leaving = nullptr;
Fiber* entering = nullptr;

}  // namespace

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
#ifdef PAGEWARP_SIM_ASAN
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_bytes_);
#endif
  munmap(mapping_, kMappingBytes);
}

void Fiber::map_stack() {
  void* mapping = mmap(nullptr, kMappingBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) fail("there is no memory for a thread's stack");
  mapping_ = mapping;
  mprotect(mapping_, kGuardBytes, PROT_NONE);

  // Stacks that all start at one page offset would compete for the same cache sets.
  static std::size_t stacks = 0;
  const std::size_t stagger_bytes = stacks++ * 17 % 512 * 64;
  stack_ = static_cast<char*>(mapping_) + kGuardBytes;
  stack_bytes_ = kMappingBytes - kGuardBytes - stagger_bytes;
}

void Fiber::reset(void (*entry)()) {
  if (mapping_ == nullptr) map_stack();
  entry_ = entry;
  char* const bottom = static_cast<char*>(mapping_) + kGuardBytes;
#ifdef PAGEWARP_SIM_ASAN
  ASAN_UNPOISON_MEMORY_REGION(stack_, stack_bytes_);
#endif
#ifdef PAGEWARP_SIM_OWN_SWITCH
  // Six saved registers, the address that the switch returns to, and a null caller.
  void** frame = reinterpret_cast<void**>(bottom + stack_bytes_) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(&Fiber::start);
  stack_pointer_ = frame;
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = bottom;
  context_.uc_stack.ss_size = stack_bytes_;
  context_.uc_link = nullptr;
  makecontext(&context_, &Fiber::start, 0);
#endif
}

void Fiber::start() {
  land(nullptr);
  entering->entry_();
}

void Fiber::jump(Fiber& next, [[maybe_unused]] void** fake_stack) {
  leaving = this;
  entering = &next;
#ifdef PAGEWARP_SIM_ASAN
  __sanitizer_start_switch_fiber(fake_stack, next.stack_, next.stack_bytes_);
#endif
#ifdef PAGEWARP_SIM_OWN_SWITCH
  pagewarp_switch_stack(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
}

void Fiber::land([[maybe_unused]] void* fake_stack) {
#ifdef PAGEWARP_SIM_ASAN
  // This is also how the bounds of the host's stack become known.
  __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

void Fiber::switch_to(Fiber& next) {
  void* fake_stack = nullptr;
  jump(next, &fake_stack);
  land(fake_stack);
}

void Fiber::exit_to(Fiber& next) {
  jump(next, nullptr);
  std::abort();
}

}  // namespace pagewarp::sim
