// Bounds the memory that large reads take together.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <utility>

#include "absl/functional/function_ref.h"
#include "lib/base/mutex.h"
#include "lib/base/read_meter.h"

namespace qs::internal {

// Reads share `shared_bytes`. One that does not fit waits until it does, or until its turn comes to
// be the one read outside that limit. A read learns its size as it goes, so without that place the
// reads that hold a part could all be waiting for more. Thread-safe.
class ReadLimiter {
 public:
  static constexpr size_t kSharedBytes = size_t{64} << 20;
  // Any read may take this much without asking.
  static constexpr size_t kFreeBytes = size_t{256} << 10;

  // The memory of one thread's read. It counts twice the answer, which is copied to be sent.
  class Claim final : public ReadMeter {
   public:
    // `abandon` must make a Send in progress return. It is called from another thread.
    explicit Claim(ReadLimiter& limiter, std::function<void()> abandon = nullptr)
        : limiter_(limiter), abandon_(std::move(abandon)) {}
    ~Claim() { Release(); }

    void AddToAnswer(size_t bytes) override {
      Cover(answer_bytes_ += bytes, /*may_be_locked=*/false);
    }
    void NeedBlock(size_t bytes) override { Cover(bytes, /*may_be_locked=*/true); }
    void Release() override;

    // Whether it holds memory that others may be waiting for.
    bool holding() const { return granted_ > 0; }
    // Runs `write`, which hands an answer of `bytes` to the caller. If other reads are waiting and
    // it has taken two seconds and one more for each MiB, or 30 in all, it is abandoned.
    bool Send(size_t bytes, absl::FunctionRef<bool()> write);

   private:
    friend class ReadLimiter;

    void Cover(size_t bytes, bool may_be_locked);

    ReadLimiter& limiter_;
    const std::function<void()> abandon_;
    size_t answer_bytes_ = 0;
    size_t granted_ = 0;
  };

  explicit ReadLimiter(size_t shared_bytes = kSharedBytes) : free_bytes_(shared_bytes) {}

 private:
  struct Sender {
    const Claim* claim;
    Deadline overdue_at;
  };

  // Returns once `claim` has `bytes` in all.
  void Grant(Claim& claim, size_t bytes, bool may_be_locked);
  void AbandonOverdue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  CondVar changed_;
  size_t free_bytes_ ABSL_GUARDED_BY(mu_);
  const Claim* outside_ ABSL_GUARDED_BY(mu_) = nullptr;
  Deadline outside_since_ ABSL_GUARDED_BY(mu_) = Deadline::Now();
  std::list<const Claim*> waiting_ ABSL_GUARDED_BY(mu_);
  std::list<Sender> senders_ ABSL_GUARDED_BY(mu_);
};

}  // namespace qs::internal
