#include "lib/memory/hot_ring.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include "lib/memory/atomic_words.h"
#include "lib/memory/mapping.h"
#include "lib/util/check.h"

namespace qs::internal::hot {
namespace {

class ReleasingRing final : public Ring {
 public:
  ReleasingRing(char* memory, size_t bytes, size_t capacity) : Ring(memory, bytes, capacity) {}

  size_t touched_bytes() const override {
    return RoundUp(head_, step_) + RoundUp(lap_end_, step_) - kept_from_;
  }

  std::optional<size_t> Append(size_t bytes) override {
    if (step_ != kHugePageBytes && WantsHugePages()) {
      step_ = kHugePageBytes;
      kept_from_ = RoundDown(kept_from_, step_);
      UseHugePages(memory_, bytes_, true);
      if (lap_end_ == 0) CollapsePages(at(kept_from_), RoundUp(head_, step_) - kept_from_);
    }
    if (head_ + bytes > bytes_) {
      QS_DCHECK(lap_end_ == 0);
      if (used_ == 0) {
        Clear();
      } else {
        lap_end_ = head_;
        head_ = 0;
      }
    }
    head_ += bytes;
    used_ += bytes;
    QS_DCHECK(lap_end_ == 0 || head_ <= kept_from_);
    return head_ - bytes;
  }

  void DropFromTail(size_t bytes, absl::FunctionRef<void()> before_reuse) override {
    tail_ += bytes;
    used_ -= bytes;
    const bool lap_ended = tail_ == lap_end_;
    const size_t free_until = lap_ended ? bytes_ : RoundDown(tail_, step_);
    if (free_until > kept_from_ || used_ == 0) {  // Append may clear a ring that is empty.
      before_reuse();
      ZeroPages(at(kept_from_), free_until - kept_from_);
      kept_from_ = free_until;
    }
    if (lap_ended) tail_ = kept_from_ = lap_end_ = 0;
  }

  void Clear() override {
    ZeroPages(memory_, bytes_);
    UseHugePages(memory_, bytes_, false);
    step_ = small_step_;
    head_ = tail_ = used_ = kept_from_ = lap_end_ = 0;
  }

 private:
  const size_t small_step_ = step_;
  size_t head_ = 0;
  size_t kept_from_ = 0;  // The pages before this have been given back.
  // An item does not wrap. While the head is a lap ahead, the tail's lap ends here; otherwise 0.
  size_t lap_end_ = 0;
};

}  // namespace

size_t Ring::SmallStep(size_t capacity) {
  const size_t step = std::min(std::bit_floor(capacity / 64), size_t{128} << 10);
  return std::max(step, static_cast<size_t>(getpagesize()));
}

size_t Ring::AlignmentFor(size_t capacity) {
  return capacity >= 16 * kHugePageBytes ? kHugePageBytes : SmallStep(capacity);
}

// One item's worth is for the copy, and one for the gap at the end of a lap.
size_t Ring::BytesFor(size_t capacity, size_t item_bytes) {
  const size_t alignment = AlignmentFor(capacity);
  return RoundUp(capacity + 2 * item_bytes + 2 * alignment, alignment);
}

bool Ring::WantsHugePages() const { return may_use_huge_pages_ && used_ >= 2 * kHugePageBytes; }

std::unique_ptr<Ring> Ring::Releasing(char* memory, size_t bytes, size_t capacity) {
  return std::make_unique<ReleasingRing>(memory, bytes, capacity);
}

}  // namespace qs::internal::hot
