#include "lib/util/per_thread.h"

namespace qs::internal {
namespace {

constinit std::array<std::atomic<bool>, kSharedSlot> taken{};

class SlotOwner {
 public:
  SlotOwner() {
    thread_slot = 0;
    while (thread_slot < kSharedSlot && taken[thread_slot].exchange(true)) ++thread_slot;
  }
  ~SlotOwner() {
    if (thread_slot != kSharedSlot) taken[thread_slot].store(false);
    thread_slot = kSharedSlot;  // For reads from later thread-exit destructors.
  }
};

}  // namespace

int ClaimThreadSlot() {
  thread_local const SlotOwner owner;
  return thread_slot;
}

}  // namespace qs::internal
