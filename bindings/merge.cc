// pagewarp/merge.h through the FFI. python/pagewarp/_merge.py passes the same arguments.
#include "pagewarp/merge.h"

#include <array>
#include <span>

#include "core/element.h"
#include "export.h"
#include "kernels.h"
#include "merge/checks.h"
#include "merge/cuda.h"

namespace pagewarp::bindings {
namespace {

void merge_all(Arguments& in) {
  const int count = in.integer("the number of states");
  in.check().range("the number of states", count, 2, merge::kMaxStates);
  std::array<AttentionState, merge::kMaxStates> states;
  for (int i = 0; i < count; ++i) states[i].out = in.tensor(merge::kOutNames[i]);
  for (int i = 0; i < count; ++i) states[i].lse = in.tensor(merge::kLseNames[i]);
  const AttentionState merged{.out = in.tensor("out"), .lse = in.optional_tensor("lse")};
  const bool lse_base2 = in.flag("lse_base2");
  merge_states(std::span(states).first(count), merged, {}, lse_base2,
               current_stream(merged.out.device));
}

ffi::Array<ffi::Any> kernels(Arguments& in) {
  const DeviceLimits limits = read_limits(in);
  const merge::Config config{.type = element_of(in.dtype("dtype")),
                             .out_type = element_of(in.dtype("out_dtype")),
                             .states = in.integer("states"),
                             .dim = in.integer("dim"),
                             .partial = false};
  return describe_kernels(std::array{merge::kernel_source(config, limits)});
}

}  // namespace

PW_EXPORT(merge_states, "merge_states", merge_all)
PW_EXPORT(merge_kernels, "merge_states.kernels", kernels)

}  // namespace pagewarp::bindings
