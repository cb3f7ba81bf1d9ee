// A ring whose log is a queue of runs, each of which may lie anywhere in its memory.
#include <algorithm>
#include <deque>
#include <vector>

#include "lib/memory/atomic_words.h"
#include "lib/memory/hot_ring.h"
#include "lib/memory/mapping.h"

namespace qs::internal::hot {
namespace {

class RecyclingRing final : public Ring {
 public:
  RecyclingRing(char* memory, size_t bytes, size_t capacity) : Ring(memory, bytes, capacity) {}

  size_t touched_bytes() const override { return touched_; }

  std::optional<size_t> Append(size_t bytes) override {
    const bool fits =
        !runs_.empty() && runs_.back().end + bytes <= RoundUp(runs_.back().end, step_);
    if (!fits && !FindRoom(bytes)) return std::nullopt;
    size_t& head = runs_.back().end;
    head += bytes;
    used_ += bytes;
    if (head > touched_) TouchUpTo(head);
    return head - bytes;
  }

  void DropFromTail(size_t bytes, absl::FunctionRef<void()> before_reuse) override {
    tail_ += bytes;
    used_ -= bytes;
    Run& run = runs_.front();
    if (tail_ == run.end) {
      before_reuse();
      runs_.pop_front();
      if (!runs_.empty()) tail_ = runs_.front().begin;
    } else if (RoundDown(tail_, step_) > run.begin) {
      before_reuse();
      run.begin = RoundDown(tail_, step_);
    }
  }

  void Clear() override {
    runs_.clear();
    used_ = 0;
  }

 private:
  // It starts at a multiple of the step, and occupies its last step whole.
  struct Run {
    size_t begin;
    size_t end;
  };

  // Makes sure that `bytes` are free after the last run, if need be by starting another.
  bool FindRoom(size_t bytes) {
    // What is left of a step when a run ends is lost, so a gap is worth moving to only if it holds
    // several such items.
    constexpr size_t kItemsWorthMoving = 8;
    const std::vector<Run> gaps = Gaps();
    const auto holding = [&](size_t wanted) {
      return std::ranges::find_if(gaps, [&](Run gap) { return gap.end - gap.begin >= wanted; });
    };
    const size_t head = runs_.empty() ? bytes_ : runs_.back().end;
    const bool can_go_on = std::ranges::any_of(gaps, [&](Run gap) {
      return gap.begin == RoundUp(head, step_) && head + bytes <= gap.end;
    });
    if (can_go_on && head + bytes <= touched_) return true;
    auto gap = holding(kItemsWorthMoving * bytes);
    const bool recycles = gap != gaps.end() && gap->begin + bytes <= touched_;
    if (can_go_on && !recycles) return true;
    if (gap == gaps.end()) gap = holding(bytes);
    if (gap == gaps.end()) return false;
    if (runs_.empty()) tail_ = gap->begin;
    runs_.push_back({gap->begin, gap->begin});
    return true;
  }

  // In ascending order.
  std::vector<Run> Gaps() const {
    std::vector<Run> taken(runs_.begin(), runs_.end());
    std::ranges::sort(taken, {}, &Run::begin);
    taken.push_back({bytes_, bytes_});
    std::vector<Run> gaps;
    size_t from = 0;
    for (const Run run : taken) {
      if (run.begin > from) gaps.push_back({from, run.begin});
      from = RoundUp(run.end, step_);
    }
    return gaps;
  }

  void TouchUpTo(size_t end) {
    touched_ = RoundUp(end, step_);
    if (!WantsHugePages()) return;
    touched_ = RoundUp(end, kHugePageBytes);
    FillWithHugePages(at(huge_until_), touched_ - huge_until_);
    huge_until_ = touched_;
  }

  std::deque<Run> runs_;  // From the tail's to the head's.
  size_t touched_ = 0;
  size_t huge_until_ = 0;
};

}  // namespace

std::unique_ptr<Ring> Ring::Recycling(char* memory, size_t bytes, size_t capacity) {
  return std::make_unique<RecyclingRing>(memory, bytes, capacity);
}

}  // namespace qs::internal::hot
