// Bounds the memory that large reads take together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <utility>

#include "lib/util/mutex.h"
#include "lib/util/read_meter.h"

namespace qs::internal {

// A semaphore over `shared_bytes` of memory. A read learns its size as it goes, so reads that each
// hold a part could all wait for more, and deadlock. Therefore one read at a time gets the
// overdraft: it may take any amount, outside the limit. Thread-safe.
class ReadLimiter {
 public:
  static constexpr size_t kSharedBytes = size_t{64} << 20;
  // Any read may take this much without asking.
  static constexpr size_t kFreeBytes = size_t{256} << 10;

  // The remote caller of a read. Its functions must not block.
  class Caller {
   public:
    // Whether the call has been cancelled or is past its deadline. Once true, it stays so.
    virtual bool Left() = 0;
    // A count that grows as the caller takes bytes. Called from another thread.
    virtual uint64_t BytesTaken() = 0;
    // Must end the sending of the answer. Called from another thread.
    virtual void Abandon() = 0;

   protected:
    ~Caller() = default;
  };

  // A stream's caller may pause for as long as it likes, so single replies get memory first.
  enum class Replies : uint8_t { kOne, kStream };

  class Claim;

  // The memory that one read holds, from its first charge until its answer has left. It counts the
  // answer twice, since sending copies it. One thread at a time may use it.
  class Share {
   public:
    explicit Share(ReadLimiter& limiter, Caller* caller = nullptr, Replies replies = Replies::kOne)
        : limiter_(limiter), caller_(caller), replies_(replies) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { Release(); }

    // Blocks until it has the memory for an answer of `bytes`.
    void Cover(size_t bytes) { Cover(bytes, /*may_be_locked=*/false); }
    // Whether it holds memory that others may be waiting for.
    bool holding() const { return granted_ > 0; }
    // From now until Release, while other reads wait for memory, the caller is abandoned if it
    // takes almost nothing for about two seconds, or needs over 30 in all.
    void BeginSending();
    void Release();

   private:
    friend class ReadLimiter;
    friend class Claim;

    void Cover(size_t bytes, bool may_be_locked);

    ReadLimiter& limiter_;
    Caller* const caller_;
    const Replies replies_;
    size_t answer_bytes_ = 0;
    size_t granted_ = 0;
    bool caller_left_ = false;
  };

  // Charges a share for what this thread reads.
  class Claim final : public ReadMeter {
   public:
    explicit Claim(Share& share) : share_(share) { caller_left_ = share.caller_left_; }
    // With a share of its own, which it releases at its end.
    explicit Claim(ReadLimiter& limiter, Caller* caller = nullptr, Replies replies = Replies::kOne)
        : own_(std::in_place, limiter, caller, replies), share_(*own_) {}

    void AddToAnswer(size_t bytes) override {
      Cover(share_.answer_bytes_ += bytes, /*may_be_locked=*/false);
    }
    void NeedBlock(size_t bytes) override { Cover(bytes, /*may_be_locked=*/true); }
    void Release() override { share_.Release(); }

   private:
    void Cover(size_t bytes, bool may_be_locked) {
      share_.Cover(bytes, may_be_locked);
      caller_left_ = share_.caller_left_;
    }

    std::optional<Share> own_;
    Share& share_;
  };

  explicit ReadLimiter(size_t shared_bytes = kSharedBytes) : free_bytes_(shared_bytes) {}

 private:
  struct Sender {
    const Share* share;
    Deadline overdue_at;
    // Both are as of the last progress that a waiting read saw.
    std::optional<uint64_t> bytes_taken = {};
    Deadline stalled_at = Deadline::Never();
    bool abandoned = false;
  };

  // Blocks until `share` has `bytes` in all. `may_be_locked` says that RocksDB may hold a lock.
  void Grant(Share& share, size_t bytes, bool may_be_locked);
  // These two are null if there is no such read.
  const Share* FirstWaitingForOneReply() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  const Share* NextForOverdraft() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void AbandonStalled() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  CondVar changed_;
  size_t free_bytes_ ABSL_GUARDED_BY(mu_);
  const Share* overdraft_ ABSL_GUARDED_BY(mu_) = nullptr;
  Deadline overdraft_since_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  Replies last_overdraft_ ABSL_GUARDED_BY(mu_) = Replies::kOne;
  // RocksDB's allocations cannot fail, so even a read whose caller has left needs memory to finish.
  // Such reads send nothing, and may exceed the limit one at a time.
  const Share* cancelled_ ABSL_GUARDED_BY(mu_) = nullptr;
  Deadline check_senders_at_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  std::list<const Share*> waiting_ ABSL_GUARDED_BY(mu_);
  std::list<Sender> senders_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
