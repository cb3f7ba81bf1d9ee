// RocksDB iterators that scans keep between steps, and pass on to later scans.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "lib/storage/engine.h"
#include "lib/util/mutex.h"
#include "lib/util/tasks.h"

namespace qs::internal {

// Creating an iterator costs a quarter as much as a seek, and a seek as much as ten steps, so scans
// avoid both. But an iterator keeps the write buffers and tables that it began with, however old.
// The pool therefore destroys all its iterators every second, including those that it has lent out;
// a scan that loses its own borrows another and seeks again.
//
// Thread-safe. A slot's lock is taken before the pool's.
class IteratorPool {
  struct Slot;

 public:
  // Iterators over kData of the same kind are interchangeable.
  struct Kind {
    Index index = 0;  // Of the data that the iterator shows.
    bool bulk = false;
    Engine::Iterator::Bounded bounded = Engine::Iterator::Bounded::kNowhere;

    bool operator==(const Kind&) const = default;
  };

  // A borrowed iterator. It may outlive the pool. Not thread-safe.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&&) = default;
    Lease& operator=(Lease&&) = delete;
    ~Lease() { Return(); }

    // Calls `use` with the iterator and returns true, unless there is none any more. The engine
    // stays open during the call.
    template <typename Use>
    bool With(const Use& use) {
      if (slot_ == nullptr) return false;
      MutexLock lock(slot_->mu);
      if (slot_->expired.load(std::memory_order_relaxed)) return false;
      use(*slot_->iterator);
      return true;
    }

    // Offers the iterator to later scans.
    void Return();
    // Destroys the iterator, as is right for one that has failed or holds a large block.
    void Discard();

   private:
    friend class IteratorPool;
    std::shared_ptr<Slot> slot_;
  };

  explicit IteratorPool(const Engine& engine);
  // Waits for the calls of Lease::With that are in progress.
  ~IteratorPool();

  // Replaces the iterator of `lease`. `snapshot` must show the data at `kind.index`.
  void Lend(Lease& lease, const Kind& kind, const Engine::Snapshot& snapshot);
  // Destroys the iterators now, except those in the midst of a step, which are not used again.
  void ExpireAll();

 private:
  static constexpr size_t kMostIdle = 64;

  struct Slot {
    Slot(IteratorPool& pool, const Kind& kind, Engine::Iterator iterator)
        : pool(pool), kind(kind), iterator(std::move(iterator)) {}
    void Destroy();

    IteratorPool& pool;  // Alive while `mu` is held and there is an iterator.
    const Kind kind;
    std::atomic<bool> expired = false;  // Always set if there is no iterator.
    Mutex mu;
    std::optional<Engine::Iterator> iterator ABSL_GUARDED_BY(mu);
  };

  // Null if there is none of that kind.
  std::shared_ptr<Slot> TakeIdle(const Kind& kind);
  // Returns the slot that had to make room, if any.
  std::shared_ptr<Slot> AddIdle(std::shared_ptr<Slot> slot);

  const Engine& engine_;
  Mutex mu_;
  std::vector<std::shared_ptr<Slot>> slots_ ABSL_GUARDED_BY(mu_);  // All that have an iterator.
  std::vector<std::shared_ptr<Slot>> idle_ ABSL_GUARDED_BY(mu_);   // The latest to return is last.
  bool expiry_started_ ABSL_GUARDED_BY(mu_) = false;
  PeriodicTask expiry_;
};

}  // namespace qs::internal
