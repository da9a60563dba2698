// A warp routes a token. Slot s of lane l holds expert 32 s + l, and lane p ends with pick p.
#pragma once

#include "device/convert.cuh"
#include "device/lane_reduce.cuh"
#include "device/order_key.h"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "routing/kernels/problem.h"

namespace pagewarp::routing {

constexpr int kExperts = kConfig.experts;
constexpr int kSlots = ceil_div(kExperts, 32);
constexpr int kGroupSize = kConfig.group_size();

using Keys = u32[kSlots];
using Floats = float[kSlots];

PW_INLINE int expert_in(int slot) { return (32 * slot) + lane_index(); }
PW_INLINE u32 key_of(float value) { return Key::of(ptx::bits_of(value)); }

PW_INLINE float number_of(u32 key) {
  return ptx::float_from_bits(key > kNanKey ? Key::bits(key) : 0x7FFFFFFFU);
}

PW_INLINE u32 greatest_key(u32 key) {
  return static_cast<u32>(ptx::max_of_lanes(static_cast<int>(key ^ Key::kSign))) ^ Key::kSign;
}

/// Slots past the last expert hold NaN.
template <Element kType>
PW_INLINE void load_row(const u8* row, Floats& values) {
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    const int expert = lesser(expert_in(slot), kExperts - 1);
    float pair[2];
    if constexpr (kType == Element::kF32) {
      pair[0] = ptx::load_global(reinterpret_cast<const float*>(row) + expert);
    } else {
      unpack_pair<kType>(ptx::load_global(reinterpret_cast<const u16*>(row) + expert), pair);
    }
    values[slot] = expert_in(slot) < kExperts ? pair[0] : number_of(kNanKey);
  }
}

PW_INLINE void compute_scores(const Floats& logits, Floats& scores) {
  constexpr bool kSoftmax = kConfig.function == Function::kSoftmax;
  float largest = logits[0];
  if constexpr (kSoftmax) {
    PW_UNROLL
    for (const float logit : logits) largest = ptx::max(largest, logit);
    largest = number_of(greatest_key(key_of(largest)));
  }
  float sum = 0;
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    scores[slot] =
        raw_score(kConfig.function, logits[slot], largest, [](float x) { return expf(x); });
    sum += scores[slot];
  }
  if constexpr (kSoftmax) {
    const float factor = share_of(1, reduce_lanes<32>(sum, Sum{}));
    PW_UNROLL
    for (float& score : scores) score *= factor;
  }
}

PW_INLINE u32 key_of_group(const Keys& keys, int group) {
  const int first = group * kGroupSize;
  u32 best = kNoKey;
  u32 second = kNoKey;
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    if (32 * (slot + 1) <= first || 32 * slot >= first + kGroupSize) continue;
    const u32 key = expert_in(slot) / kGroupSize == group ? keys[slot] : kNoKey;
    second = greater(second, lesser(best, key));
    best = greater(best, key);
  }
  const u32 top = greatest_key(best);
  if constexpr (!kConfig.sums_two_best()) return top;
  const bool holds_top = ptx::first_lane(best == top) == lane_index();
  return key_of(number_of(top) + number_of(greatest_key(holds_top ? second : best)));
}

/// Lane g ranks group g.
PW_INLINE void drop_worst_groups(Keys& keys, int kept_groups) {
  u32 group_keys[kConfig.groups];
  u32 own = kNoKey;
  PW_UNROLL
  for (int group = 0; group < kConfig.groups; ++group) {
    group_keys[group] = key_of_group(keys, group);
    if (group == lane_index()) own = group_keys[group];
  }
  int better = 0;
  PW_UNROLL
  for (int group = 0; group < kConfig.groups; ++group) {
    if (group < lane_index() ? group_keys[group] >= own : group_keys[group] > own) ++better;
  }
  const u32 kept = ptx::lanes_where(better < kept_groups);
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    const int group = lesser(expert_in(slot), kExperts - 1) / kGroupSize;
    if (((kept >> group) & 1U) == 0) keys[slot] = kNoKey;
  }
}

/// Removes the best expert from `keys`, and returns it.
PW_INLINE int take_best(Keys& keys) {
  u32 best = keys[0];
  int expert = expert_in(0);
  PW_UNROLL
  for (int slot = 1; slot < kSlots; ++slot) {
    if (keys[slot] > best) expert = expert_in(slot);
    best = greater(best, keys[slot]);
  }
  const int taken = ptx::min_of_lanes(best == greatest_key(best) ? expert : kMaxExperts);
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    if (expert_in(slot) == taken) keys[slot] = kNoKey;
  }
  return taken;
}

/// 0 for an expert of -1.
PW_INLINE float score_of(const Floats& scores, int expert) {
  float found = 0;
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    const float score = ptx::shuffle(scores[slot], expert & 31);
    if (expert >> 5 == slot) found = score;
  }
  return found;
}

template <Element kWeightType>
PW_INLINE void store_pick(const Problem& args, int token, int expert, float weight) {
  const int pick = lane_index();
  if (args.wide_ids) {
    ptx::store_global(reinterpret_cast<i64*>(args.ids.row(token)) + pick, i64{expert});
  } else {
    ptx::store_global(reinterpret_cast<int*>(args.ids.row(token)) + pick, expert);
  }
  if constexpr (kWeightType == Element::kF32) {
    ptx::store_global(reinterpret_cast<float*>(args.weights.row(token)) + pick, weight);
  } else {
    ptx::store_global(reinterpret_cast<u16*>(args.weights.row(token)) + pick,
                      static_cast<u16>(ptx::pack<kWeightType>(weight, 0)));
  }
  if (args.places != nullptr) {
    ptx::store_global(args.places + (i64{token} * args.picks) + pick, (pick * args.tokens) + token);
  }
}

PW_KERNEL(route_tokens, 32 * kBlockTokens, 1, Problem) {
  ptx::let_next_kernel_start();
  const int token = (ptx::block_index() * kBlockTokens) + warp_index();
  ptx::wait_for_previous_kernel();
  if (token >= args.tokens) return;

  Floats logits;
  Floats biases = {};
  Floats scores;
  load_row<kConfig.type>(args.logits.row(token), logits);
  if constexpr (kConfig.biased) load_row<kConfig.bias_type>(args.bias, biases);
  compute_scores(logits, scores);
  Keys keys;
  PW_UNROLL
  for (int slot = 0; slot < kSlots; ++slot) {
    const float merit = merit_of(kConfig.biased, logits[slot], scores[slot], biases[slot]);
    keys[slot] = expert_in(slot) < kExperts ? key_of(merit) : kNoKey;
  }
  if constexpr (kConfig.groups > 1) drop_worst_groups(keys, args.kept_groups);

  int expert = -1;
  PW_NO_UNROLL
  for (int pick = 0; pick < args.picks; ++pick) {
    const int taken = take_best(keys);
    if (pick == lane_index()) expert = taken;
  }
  float weight = score_of(scores, expert);
  if (args.renormalize) weight = share_of(weight, reduce_lanes<32>(weight, Sum{}));
  if (expert >= 0) store_pick<kConfig.weight_type>(args, token, expert, weight * args.scale);
}

}  // namespace pagewarp::routing
