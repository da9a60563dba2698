// Which kernels serve a plan on a given GPU. Nothing here touches a device.
#pragma once

#include <optional>

#include "attention/kernels/config.h"
#include "attention/kernels/work.h"
#include "pagewarp/attention.h"
#include "runtime/device_limits.h"
#include "runtime/tuning.h"

namespace pagewarp::attn {

struct KernelChoice {
  KernelConfig config{};
  int blocks = 0;
  int max_head_shift = 0;  ///< An item has up to 2^max_head_shift KV heads.
  int least_box_keys = 0;  ///< Pages that give smaller TMA boxes are loaded with cp.async.
  CostModel cost{};
};

/// A kernel is left out if no request within the spec's maxima would go to it.
struct Choice {
  std::optional<KernelChoice> wide;
  std::optional<KernelChoice> narrow;
  int shared_sms = 0;  ///< As in ScheduleArgs.
};

/// Calls `visit(name, field)` for each field that only changes a kernel's speed, in the order of
/// declaration. The plan and the run decide the others.
template <class Config, class Visit>
void for_each_tuned_field(Config& config, Visit visit) {
  visit("math_warps", config.math_warps);
  visit("fragments", config.fragments);
  visit("tile_keys", config.tile_keys);
  visit("kv_stages", config.kv_stages);
  visit("query_stages", config.query_stages);
  visit("blocks_per_sm", config.blocks_per_sm);
  visit("query_in_registers", config.query_in_registers);
}

/// `spec` has its defaults filled in. The features change neither the rows of a tile, nor the
/// number of blocks or of warps in them, so one schedule serves runs with any features.
///
/// `tuning`, such as "wide.tile_keys=176,narrow.kv_stages=4", overrides single fields.
Choice choose_kernels(const AttentionSpec& spec, const DeviceLimits& limits, u32 features = 0,
                      const Tuning& tuning = {});

}  // namespace pagewarp::attn
