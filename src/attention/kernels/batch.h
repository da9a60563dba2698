// How index tensors describe a batch, and how their content is bounded. Host and device share it.
#pragma once

#include "device/types.h"

namespace pagewarp::attn {

/// The bits of `Status` in pagewarp/error.h, which device code cannot include.
enum Fault : u32 {
  kBadPageId = 1,
  kBadKvLength = 2,
  kBadQueryRange = 4,
  kNotScheduled = 8,
  kBadMask = 16,
};

/// Limits that keep every position, and every packed row index, inside an int.
constexpr int kMaxKvLen = 1 << 30;
constexpr int kMaxQueryRows = 1 << 30;  ///< Query tokens times query heads.
constexpr int kMaxRequests = 1 << 20;
constexpr int kMaxHeads = 1 << 12;
constexpr int kMaxPageSize = 1 << 24;

enum class KvForm : int { kSingle, kRagged, kPageLists, kBlockTable };

/// Index tensors whose shapes the host has checked, and whose content nobody has.
struct BatchIndex {
  KvForm form;
  int requests;
  const int* query_indptr;
  const int* kv_indptr;  ///< Ragged and page lists.
  const int* kv_lens;    ///< Block table: tokens. Page lists: tokens in the last page.
  const int* pages;
  i64 page_entries;      ///< Page lists: length of `pages`. Block table: its width.
  i64 table_stride;      ///< Block table: entries from one row to the next.
  int single_query_len;  ///< A single request has no index tensors.
  int single_kv_len;
  int page_size;
  int max_query_tokens;
  int max_query_len;
};

struct Request {
  const int* pages;  ///< Its page ids, enough for `kv_len`; null if KV is not paged.
  int kv_start;      ///< Its first row, if KV is not paged.
  int kv_len;
  int query_start;
  int query_len;
};

/// Reads request `b`, with `load(const int*)` for each entry. A range of zero length or less is
/// empty. One that breaks its bounds is made empty too, and adds a bit to `faults`.
///
/// The caller must still drop a request whose queries start before the end of an earlier one's.
template <class Load>
constexpr Request read_request(const BatchIndex& batch, int b, Load load, u32& faults) {
  Request request{};
  if (batch.form == KvForm::kSingle) {
    request.query_len = batch.single_query_len;
    request.kv_len = batch.single_kv_len;
    return request;
  }
  const bool has_indptr = batch.form != KvForm::kBlockTable;
  const i64 query_start = load(batch.query_indptr + b);
  const i64 query_end = load(batch.query_indptr + b + 1);
  const i64 first = has_indptr ? load(batch.kv_indptr + b) : 0;
  const i64 last = has_indptr ? load(batch.kv_indptr + b + 1) : 0;
  const i64 tokens = batch.form != KvForm::kRagged ? load(batch.kv_lens + b) : 0;

  if (query_end <= query_start) return request;
  if (query_start < 0 || query_end > batch.max_query_tokens ||
      query_end - query_start > batch.max_query_len) {
    faults |= kBadQueryRange;
    return request;
  }
  request.query_start = static_cast<int>(query_start);
  request.query_len = static_cast<int>(query_end - query_start);

  if (has_indptr ? last <= first : tokens <= 0) return request;
  i64 kv_len = last - first;
  bool sound = first >= 0;
  if (batch.form == KvForm::kPageLists) {
    kv_len = (kv_len - 1) * batch.page_size + tokens;
    sound = sound && last <= batch.page_entries && tokens >= 0 && tokens <= batch.page_size;
  } else if (batch.form == KvForm::kBlockTable) {
    kv_len = tokens;
    sound = tokens <= batch.page_entries * batch.page_size;
  }
  if (!sound || kv_len > kMaxKvLen) {
    faults |= kBadKvLength;
    return request;
  }
  request.kv_len = static_cast<int>(kv_len);
  if (batch.form == KvForm::kRagged) {
    request.kv_start = static_cast<int>(first);
  } else {
    request.pages = batch.pages + (has_indptr ? first : b * batch.table_stride);
  }
  return request;
}

}  // namespace pagewarp::attn
