// A reader's ties to one run of one node: its memory, if the layout is known, and its clock.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "lib/attach/connection.h"
#include "lib/memory/hot_lookup.h"
#include "lib/memory/shared_header.h"

namespace qs::internal::attach {

// Addresses that one node's memory after another is mapped at. They stay readable until the reader
// is detached, so a thread that is late reads nonsense, which it discards, and does not crash.
struct Region {
  char* start = nullptr;
  size_t bytes = 0;
};

// Constant once it is in use, and kept until the reader is detached.
struct Session {
  bool mapped() const { return header != nullptr; }
  bool owner_alive() const {
    return (header->owner.load(std::memory_order_relaxed) & FUTEX_TID_MASK) != 0;
  }
  // The age at `time` of data that was fresh at `fresh_at` by the node's clock.
  int64_t AgeAt(int64_t time, int64_t fresh_at) const;

  // Maps the memory that `welcome` brings over that of `previous`, which may be null. It leaves the
  // session unmapped if this process cannot use that memory, and fails if it is damaged.
  int Map(const Welcome& welcome);
  // Unmaps the region unless `previous` shares it.
  void Unmap() const;

  const SharedHeader* header = nullptr;
  FilterLookup<Bounds::kChecked> filter = {};
  hot::Lookup<Bounds::kChecked> table = {};
  ReadSamples* samples = nullptr;

  uint64_t owner = 0;
  uint32_t serial = 0;  // From 1.
  int64_t clock_shift = 0;
  int64_t default_max_age = kNoLimit;
  Region region = {};
  Session* previous = nullptr;
};

}  // namespace qs::internal::attach
