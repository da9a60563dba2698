// What a cascade refuses beyond what attention does.
#pragma once

#include "attention/kernels/batch.h"
#include "core/checks.h"
#include "pagewarp/cascade.h"

namespace pagewarp::cascade {

/// Returns the spec with its defaults filled in.
CascadeSpec check_spec(const Checker& check, const CascadeSpec& spec);

attn::BatchIndex check_level(const CascadeSpec& spec, int level, const CascadeLevel& index);

/// Refuses the options that have no meaning for a part of a request's keys.
void refuse_unsplittable(const Checker& check, const AttentionOptions& options);

}  // namespace pagewarp::cascade
