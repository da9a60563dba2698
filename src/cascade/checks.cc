#include "cascade/checks.h"

#include <array>
#include <string>

#include "attention/check_batch.h"
#include "attention/check_spec.h"
#include "cascade/kernels/placement.h"
#include "cascade/workspace.h"

namespace pagewarp::cascade {

CascadeSpec check_spec(const Checker& check, const CascadeSpec& spec) {
  check.range("levels", spec.levels, 2, kMaxLevels);
  if (spec.attention.batch_invariant) {
    check.fail(
        "batch_invariant is true; it must be false, as a row's bits depend on where its "
        "keys are divided into levels");
  }
  return {.attention = attn::check_spec(check, spec.attention), .levels = spec.levels};
}

attn::BatchIndex check_level(const CascadeSpec& spec, int level, const CascadeLevel& index) {
  static constexpr std::array<const char*, kMaxLevels> kOperations = {
      "cascade.schedule: levels[0]", "cascade.schedule: levels[1]", "cascade.schedule: levels[2]",
      "cascade.schedule: levels[3]", "cascade.schedule: levels[4]", "cascade.schedule: levels[5]",
      "cascade.schedule: levels[6]", "cascade.schedule: levels[7]"};
  return attn::check_batch(Checker{kOperations.at(level)}, level_spec(spec, level),
                           index.query_indptr, index.kv);
}

void refuse_unsplittable(const Checker& check, const AttentionOptions& options) {
  const auto refuse = [&](bool given, const char* name, const char* reason) {
    if (given) check.fail(std::string(name) + " is given; a cascade takes none, as " + reason);
  };
  const char* by_key = "it indexes all of a request's keys";
  refuse(options.custom_mask.has_value(), "custom_mask", by_key);
  refuse(options.item_mask.has_value(), "item_mask", by_key);
  refuse(options.block_mask.has_value(), "block_mask", by_key);
  const Positions& positions = options.positions;
  refuse(positions.first_query.given() || positions.first_key.given() || positions.queries.given(),
         "positions", "they follow from the lengths of its levels");
  refuse(options.variant != nullptr, "variant", "its hooks would see each level apart");
}

}  // namespace pagewarp::cascade
