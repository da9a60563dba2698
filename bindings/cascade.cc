// pagewarp/cascade.h through the FFI. python/pagewarp/_cascade.py passes the same arguments.
#include "pagewarp/cascade.h"

#include <tvm/ffi/container/array.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "attention_arguments.h"
#include "cascade/checks.h"
#include "cascade/sources.h"
#include "export.h"
#include "kernels.h"
#include "options.h"
#include "spec.h"

namespace pagewarp::bindings {
namespace {

CascadeSpec read_cascade_spec(Arguments& in) {
  return cascade::check_spec(in.check(),
                             {.attention = read_spec(in), .levels = in.integer("levels")});
}

/// A level starts with the number of its index tensors, which tells the forms of `kv` apart.
CascadeLevel read_level(Arguments& in) {
  const int tensors = in.integer("the form of kv");
  const TensorView query_indptr = in.tensor("query_indptr");
  if (tensors == 3) return {query_indptr, read_page_lists(in)};
  return {query_indptr, tensors == 2 ? read_block_table(in) : read_ragged(in)};
}

/// Calls run without the GIL, so the lock keeps two Python threads from corrupting one plan.
struct SharedCascade {
  /// Python may have no library that allocates host memory, so a CPU plan can own its workspace.
  SharedCascade(const CascadeSpec& spec, const TensorView& workspace)
      : memory(workspace.given() || spec.attention.device.kind != DeviceKind::kCpu
                   ? 0
                   : cascade_workspace_size(spec).preferred),
        plan(spec, memory.empty() ? workspace
                                  : TensorView::contiguous(memory.data(), DType::kUInt8,
                                                           Device::cpu(), {std::ssize(memory)})) {}

  std::vector<std::byte> memory;
  CascadePlan plan;
  std::mutex mutex;
};

ffi::Function bind_schedule(const std::shared_ptr<SharedCascade>& shared, Device device) {
  return closure("cascade.schedule", [shared, device](Arguments& in) {
    const ScheduleHints hints{.causal = in.flag("causal"),
                              .window_left = in.optional_integer("window_left")};
    std::vector<CascadeLevel> levels;
    while (!in.at_end()) levels.push_back(read_level(in));
    const std::scoped_lock lock(shared->mutex);
    shared->plan.schedule(levels, hints, current_stream(device));
  });
}

ffi::Function bind_run(const std::shared_ptr<SharedCascade>& shared, Device device) {
  return closure("cascade.run", [shared, device](Arguments& in) {
    const AttentionTensors tensors = read_tensors(in);
    const RunOptions options(in);
    const std::scoped_lock lock(shared->mutex);
    shared->plan.run(tensors, options.get(), current_stream(device));
  });
}

/// The FFI learns a framework's stream only from a tensor argument, so Python passes the workspace.
ffi::Function bind_take_status(const std::shared_ptr<SharedCascade>& shared, Device device) {
  return closure("cascade.take_status", [shared, device](Arguments& /*in*/) {
    const std::scoped_lock lock(shared->mutex);
    return shared->plan.take_status(current_stream(device));
  });
}

/// Returns the plan's methods, which own it together, then the row size and type of its output.
ffi::Array<ffi::Any> make_plan(Arguments& in) {
  const CascadeSpec spec = read_cascade_spec(in);
  const AttentionSpec& attention = spec.attention;
  const auto shared = std::make_shared<SharedCascade>(spec, in.optional_tensor("workspace"));
  return {bind_schedule(shared, attention.device), bind_run(shared, attention.device),
          bind_take_status(shared, attention.device), attention.value_dim,
          dtype_name(attention.out_dtype.value_or(attention.dtype))};
}

ffi::Array<ffi::Any> workspace_size(Arguments& in) {
  const WorkspaceSize size = cascade_workspace_size(read_cascade_spec(in));
  return {size.minimum, size.preferred};
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const CascadeSpec spec = read_cascade_spec(in);
  return describe_kernels(cascade::kernel_sources(spec, limits, read_features(in)));
}

}  // namespace

PW_EXPORT(cascade_plan, "cascade.plan", make_plan)
PW_EXPORT(cascade_plan_workspace_size, "cascade.plan", workspace_size)
PW_EXPORT(cascade_workspace_size, "cascade.workspace_size", workspace_size)
PW_EXPORT(cascade_kernels, "cascade.kernels", kernels)

}  // namespace pagewarp::bindings
