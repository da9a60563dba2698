#include "attention/checks.h"

#include "attention/check_masks.h"
#include "attention/check_options.h"
#include "attention/check_tensors.h"
#include "attention/check_variant.h"

namespace pagewarp::attn {

Problem check_problem(const Checker& check, const AttentionSpec& spec,
                      const AttentionTensors& tensors, const AttentionOptions& options,
                      int requests) {
  Problem problem{};
  add_tensors(check, spec, tensors, options.layout, problem);
  problem.visibility = check_visibility(check, options.causal, options.window_left);
  add_score_options(check, spec, options, problem);
  add_scales(check, spec, tensors, options, problem);
  add_masks_and_positions(check, spec, options, requests, problem);
  add_variant(check, spec, options, problem);
  return problem;
}

SingleRequest check_single(const Checker& check, const AttentionTensors& tensors,
                           const AttentionOptions& options) {
  const AttentionSpec spec = spec_of(check, tensors, options.layout);
  const Problem problem = check_problem(check, spec, tensors, options, 1);
  check_mask_lengths(check, options, problem.query_tokens, problem.page_slots);
  return {spec, single_batch(spec, problem.query_tokens, problem.page_slots), problem};
}

}  // namespace pagewarp::attn
