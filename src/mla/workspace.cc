#include "mla/workspace.h"

#include <algorithm>

namespace pagewarp::mla {
namespace {

/// The offsets of the lists that follow the header, and of their end.
struct Offsets {
  std::size_t boundaries;
  std::size_t splits;
  std::size_t groups;
  std::size_t starts;
  std::size_t end;
};

template <class T>
std::size_t bytes_of(i64 count) {
  return round_up<std::size_t>(static_cast<std::size_t>(count) * sizeof(T), 128);
}

template <class T>
T* at(void* memory, std::size_t offset) {
  return reinterpret_cast<T*>(static_cast<u8*>(memory) + offset);
}

Offsets offsets_of(const MlaSpec& spec, const Choice& choice) {
  const i64 requests = std::min(spec.max_requests, spec.max_query_tokens);
  const i64 groups = (i64{spec.max_query_tokens} * spec.heads / choice.group_rows()) + requests;
  Offsets offsets{.boundaries = bytes_of<attn::WorkspaceHeader>(1)};
  offsets.splits = offsets.boundaries + bytes_of<Boundary>(choice.teams + 1);
  offsets.groups = offsets.splits + bytes_of<Split>(choice.teams + 1);
  offsets.starts = offsets.groups + bytes_of<Group>(groups);
  offsets.end = offsets.starts + bytes_of<i64>(groups + 1);
  return offsets;
}

i64 partial_rows(const Choice& choice) {
  return choice.may_split ? i64{2} * choice.teams * choice.group_rows() : 0;
}

}  // namespace

std::size_t list_bytes(const MlaSpec& spec, const Choice& choice) {
  return offsets_of(spec, choice).end;
}

std::size_t partial_bytes(const Choice& choice) {
  const i64 rows = partial_rows(choice);
  return bytes_of<float>(rows * kLatentDim) + bytes_of<Vector<float, 2>>(rows);
}

ScheduleLists lay_out_lists(const MlaSpec& spec, const Choice& choice, void* memory) {
  const Offsets offsets = offsets_of(spec, choice);
  return {.header = at<attn::WorkspaceHeader>(memory, 0),
          .boundaries = at<Boundary>(memory, offsets.boundaries),
          .splits = at<Split>(memory, offsets.splits),
          .groups = at<Group>(memory, offsets.groups),
          .starts = at<i64>(memory, offsets.starts)};
}

Partials lay_out_partials(const Choice& choice, void* memory) {
  if (!choice.may_split) return {};
  return {
      .rows = at<float>(memory, 0),
      .totals = at<Vector<float, 2>>(memory, bytes_of<float>(partial_rows(choice) * kLatentDim))};
}

}  // namespace pagewarp::mla
