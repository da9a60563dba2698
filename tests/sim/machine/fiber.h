// A stack and a saved context. Each GPU thread runs on one.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && !defined(PAGEWARP_SIM_UCONTEXT)
#define PAGEWARP_SIM_OWN_SWITCH 1
#else
#include <ucontext.h>
#endif

namespace pagewarp::sim {

class Fiber {
 public:
  /// Until `reset` is called, it stands for the host thread that switches away from it.
  Fiber() = default;
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  /// Drops what it was running. The next switch to it calls `entry`, which must end in `exit_to`.
  void reset(void (*entry)());

  /// Called on the running fiber. It returns when another one switches back.
  void switch_to(Fiber& next);
  [[noreturn]] void exit_to(Fiber& next);

 private:
  static void start();
  void map_stack();
  void jump(Fiber& next, void** fake_stack);
  static void land(void* fake_stack);

  void* mapping_ = nullptr;
  const void* stack_ = nullptr;
  std::size_t stack_bytes_ = 0;
  void (*entry_)() = nullptr;
#ifdef PAGEWARP_SIM_OWN_SWITCH
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace pagewarp::sim
