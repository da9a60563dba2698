#include "mla/workspace.h"

#include <algorithm>

namespace pagewarp::mla {

ScheduleLists lay_out_lists(const MlaSpec& spec, const Choice& choice, Arena& arena) {
  const i64 requests = std::min(spec.max_requests, spec.max_query_tokens);
  const i64 groups = (i64{spec.max_query_tokens} * spec.heads / choice.group_rows()) + requests;
  return {.header = arena.take<attn::WorkspaceHeader>(1),
          .boundaries = arena.take<Boundary>(choice.teams + 1),
          .splits = arena.take<Split>(choice.teams + 1),
          .groups = arena.take<Group>(groups),
          .starts = arena.take<i64>(groups + 1)};
}

Partials lay_out_partials(const Choice& choice, Arena& arena) {
  if (!choice.may_split) return {};
  const i64 rows = i64{2} * choice.teams * choice.group_rows();
  return {.rows = arena.take<u8>(rows * Partials::kRowBytes),
          .totals = arena.take<Vector<float, 2>>(rows)};
}

std::size_t partial_bytes(const Choice& choice) {
  Arena arena;
  lay_out_partials(choice, arena);
  return arena.used();
}

}  // namespace pagewarp::mla
