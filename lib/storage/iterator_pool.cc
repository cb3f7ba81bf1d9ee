#include "lib/storage/iterator_pool.h"

#include <iterator>
#include <utility>

namespace qs::internal {

void IteratorPool::Slot::Destroy() {
  MutexLock lock(mu);
  expired = true;
  iterator.reset();
}

void IteratorPool::Lease::Return() {
  if (slot_ == nullptr) return;
  const std::shared_ptr<Slot> slot = std::move(slot_);
  std::shared_ptr<Slot> displaced;
  {
    MutexLock lock(slot->mu);
    if (slot->expired) return slot->iterator.reset();
    displaced = slot->pool.AddIdle(slot);
  }
  if (displaced != nullptr) displaced->Destroy();
}

void IteratorPool::Lease::Discard() {
  if (slot_ != nullptr) std::exchange(slot_, nullptr)->Destroy();
}

IteratorPool::IteratorPool(const Engine& engine)
    : engine_(engine), expiry_(Runtime::System(), absl::Seconds(1), [this] { ExpireAll(); }) {}

IteratorPool::~IteratorPool() {
  expiry_.Stop();
  std::vector<std::shared_ptr<Slot>> slots;
  {
    MutexLock lock(mu_);
    slots.swap(slots_);
  }
  for (const std::shared_ptr<Slot>& slot : slots) slot->Destroy();
}

void IteratorPool::Lend(Lease& lease, const Kind& kind, const Engine::Snapshot& snapshot) {
  lease.Return();
  lease.slot_ = TakeIdle(kind);
  if (lease.slot_ != nullptr) return;
  lease.slot_ = std::make_shared<Slot>(
      *this, kind, Engine::Iterator(engine_, Column::kData, snapshot, kind.bulk, kind.bounded));
  MutexLock lock(mu_);
  slots_.push_back(lease.slot_);
  if (!std::exchange(expiry_started_, true)) expiry_.Request();
}

void IteratorPool::ExpireAll() {
  std::vector<std::shared_ptr<Slot>> slots;
  {
    MutexLock lock(mu_);
    slots.swap(slots_);
    idle_.clear();
  }
  std::vector<std::shared_ptr<Slot>> busy;
  for (const std::shared_ptr<Slot>& owner : slots) {
    Slot& slot = *owner;
    slot.expired = true;
    // A step may be waiting for the disk or for memory, so its iterator is left for the next round.
    if (slot.mu.TryLock()) {
      slot.iterator.reset();
      slot.mu.Unlock();
    } else {
      busy.push_back(owner);
    }
  }
  MutexLock lock(mu_);
  slots_.insert(slots_.end(), busy.begin(), busy.end());
}

std::shared_ptr<IteratorPool::Slot> IteratorPool::TakeIdle(const Kind& kind) {
  MutexLock lock(mu_);
  for (auto it = idle_.rbegin(); it != idle_.rend(); ++it) {
    if ((*it)->kind != kind) continue;
    std::shared_ptr<Slot> slot = std::move(*it);
    idle_.erase(std::next(it).base());
    return slot;
  }
  return nullptr;
}

std::shared_ptr<IteratorPool::Slot> IteratorPool::AddIdle(std::shared_ptr<Slot> slot) {
  MutexLock lock(mu_);
  idle_.push_back(std::move(slot));
  if (idle_.size() <= kMostIdle) return nullptr;
  std::shared_ptr<Slot> oldest = std::move(idle_.front());
  idle_.erase(idle_.begin());
  return oldest;
}

}  // namespace qs::internal
