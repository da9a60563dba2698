// Shared state that does not survive a fork.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace pagewarp {

/// The process's one T, made on first use. The child of a fork gets a new one, because the threads
/// that held the old one's locks do not exist there. It is never destroyed, so threads may go on
/// using it while the process exits.
template <class T>
T& per_process() {
  static std::atomic<T*> instance = nullptr;
  T* current = instance.load();
  if (current != nullptr) return *current;
  // Racing threads may each register the handler, which does no harm.
  pthread_atfork(nullptr, nullptr, [] { instance.store(nullptr); });
  auto fresh = std::make_unique<T>();
  return instance.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

}  // namespace pagewarp
