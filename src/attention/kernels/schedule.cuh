// Turns lengths into a balanced list of work for each block of the wide and narrow kernels.
// A block plans a whole kernel; within it, thread i keeps the books of that kernel's block i.
// Several blocks make the same plan, and each writes a part of it.
//
// Few items are apportioned: each gets blocks of its own. Otherwise wide items are first dealt
// whole. What is left, and all narrow work, is poured: the items are laid end to end, each block
// takes the stretch that brings it level with the rest, and an item that spans a boundary is split.
#pragma once

#include "attention/kernels/arguments.cuh"
#include "attention/kernels/schedule_cuts.cuh"
#include "attention/kernels/schedule_deal.cuh"
#include "attention/kernels/schedule_items.cuh"
#include "attention/kernels/schedule_memory.cuh"
#include "attention/kernels/schedule_pieces.cuh"
#include "attention/kernels/schedule_requests.cuh"
#include "attention/kernels/work.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"

namespace pagewarp::attn {

PW_INLINE void share_out(const KernelPlan& plan, bool narrow, ListPart part, const ItemList& items,
                         const ScheduleMemory& memory, ScheduleScan& scan) {
  const Apportionment apportionment(plan.cost, items, memory, scan);
  int blocks = apportionment.blocks;
  Hand hand;
  Cut cut{};
  if (blocks > 0) {
    cut = apportionment.cut();
  } else {
    blocks = choose_blocks(items, plan.cost);
    if (!narrow) hand = Dealer(plan, items, memory, part, blocks).deal();
    cut = pour(plan.cost, items, hand, blocks, scan);
  }
  PieceList(plan, !narrow && plan.segment_steps > 0, items, memory, cut, blocks, scan)
      .write(part, hand, apportionment.blocks > 0);
  hand.list_held(plan.lists, items, blocks);
}

PW_INLINE void plan_kernel(const ScheduleArgs& args, bool narrow, ListPart part) {
  const KernelPlan& plan = narrow ? args.narrow : args.wide;
  const ScheduleMemory memory(plan);
  ScheduleScan scan(ptx::shared_base());
  touch_arguments<sizeof args>(args, memory.cuts.address(ptx::thread_index()));
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  // Only block 0 sets up the status, so only it may add to it.
  const bool keeps_status = ptx::block_index() == 0;
  if (keeps_status && ptx::thread_index() == kScheduleThreads - 1) {
    ptx::store_global(&args.header->schedule_tag, args.plan_tag);
    if (ptx::load_global(&args.header->status).plan_tag != args.plan_tag) {
      ptx::store_global(&args.header->status, PlanStatus{args.plan_tag, 0});
    }
  }
  OwnRequests requests(args.batch, memory, scan);
  const ItemList items(args, narrow, requests, memory, scan);
  if (keeps_status && requests.faults != 0) {
    ptx::atomic_or_global(&args.header->status.faults, requests.faults);
  }

  if (items.count > 0) {
    share_out(plan, narrow, part, items, memory, scan);
  } else if (ptx::thread_index() < plan.blocks && part.index == 0) {
    ptx::store_global(&plan.lists.blocks[ptx::thread_index()].range, ItemRange{});
  }
}

PW_KERNEL(attention_schedule, kScheduleThreads, 1, ScheduleArgs) {
  // If there are two kernels, the odd blocks plan the narrow one.
  const int both = args.wide.blocks > 0 && args.narrow.blocks > 0 ? 1 : 0;
  const ListPart part{ptx::block_index() >> both, ptx::block_count() >> both};
  // Each call is compiled for its own kernel, which leaves much out of the narrow one's.
  if ((ptx::block_index() & both) == 1 || args.wide.blocks == 0) {
    plan_kernel(args, true, part);
  } else {
    plan_kernel(args, false, part);
  }
}

}  // namespace pagewarp::attn
