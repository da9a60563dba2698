// What a row's block needs only now and then. It waits in shared memory, as registers are scarce.
#pragma once

#include "sampling/kernels/problem.h"
#include "sampling/kernels/team.cuh"

namespace pagewarp::sampling {

struct Notes {
  RowFilters filters;
  float total;  ///< The weight of the whole row.
  u64 last_fraction;
};
static_assert(sizeof(Notes) <= RowMemory::kNotesBytes);

/// Every thread calls it, and the values of thread `writer` are kept.
PW_INLINE void keep_notes(int writer, const Notes& notes) {
  if (ptx::thread_index() == writer) shared_at<Notes>(RowMemory::kNotes).set(0, notes);
  ptx::sync_block();
}

PW_INLINE Notes notes() { return shared_at<Notes>(RowMemory::kNotes)[0]; }

}  // namespace pagewarp::sampling
