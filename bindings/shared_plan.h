// A plan that the functions of one Python object own together.
#pragma once

#include <memory>
#include <mutex>

#include "export.h"

namespace pagewarp::bindings {

/// Calls run without the GIL, so the lock keeps two Python threads from corrupting one plan.
template <class Plan>
struct SharedPlan {
  template <class Spec>
  SharedPlan(const Spec& spec, const TensorView& workspace) : plan(spec, workspace) {}

  Plan plan;
  std::mutex mutex;
};

/// The FFI learns a framework's stream only from a tensor argument, so this takes the workspace.
template <class Shared>
ffi::Function bind_take_status(const char* operation, const std::shared_ptr<Shared>& shared) {
  return closure(operation, [shared](Arguments& in) {
    const Device device = in.optional_tensor("workspace").device;
    const std::scoped_lock lock(shared->mutex);
    return shared->plan.take_status(current_stream(device));
  });
}

}  // namespace pagewarp::bindings
