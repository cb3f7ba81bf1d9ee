#include "lib/memory/key_filter.h"

#include <algorithm>
#include <utility>

#include "lib/memory/shared_memory.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

// False positives: about 0.05% at 20 bits a key, 0.08% at 18 and 0.35% at 13.
constexpr uint64_t kBuiltBitsPerKey = 20;
constexpr uint64_t kFewestBitsPerKeyAtRest = 18;
constexpr uint64_t kFewestBitsPerKey = 13;
constexpr uint64_t kFewestKeys = 256;

void AddAll(KeyFilter::Contents& contents, std::span<const uint64_t> hashes) {
  if (contents.filter != nullptr) contents.keys += contents.filter->AddAll(hashes);
}

}  // namespace

KeyFilter::KeyFilter(std::shared_ptr<SharedMemory> shared)
    : shared_(std::move(shared)),
      state_(shared_ != nullptr ? shared_->header().filter : private_state_) {}

absl::StatusOr<KeyFilter::Draft> KeyFilter::Allocate(uint64_t keys) {
  return AllocateBits(std::max(keys, kFewestKeys) * kBuiltBitsPerKey);
}

absl::StatusOr<KeyFilter::Draft> KeyFilter::AllocateBits(uint64_t bits) {
  std::unique_ptr<BloomFilter> filter;
  {
    MutexLock lock(spare_mu_);
    const auto spare = std::find_if(spares_.begin(), spares_.end(),
                                    [&](const auto& candidate) { return candidate->Resize(bits); });
    if (spare != spares_.end()) {
      filter = std::move(*spare);
      spares_.erase(spare);
    }
  }
  if (filter == nullptr) {
    QS_ASSIGN_OR_RETURN(filter, BloomFilter::Create(bits, shared_.get()));
  }
  return Draft(filter.release(), [this](BloomFilter* retired) {
    retired->Clear();
    MutexLock lock(spare_mu_);
    spares_.emplace_back(retired);
  });
}

void KeyFilter::Add(std::span<const uint64_t> hashes) {
  MutexLock lock(mu_);
  AddAll(current_, hashes);
  AddAll(next_, hashes);
}

void KeyFilter::InstallLocked(Contents contents) {
  uint64_t offset = 0;
  if (serve_ && contents.filter != nullptr) {
    offset = reinterpret_cast<uintptr_t>(contents.filter->Publish()) -
             reinterpret_cast<uintptr_t>(&state_);
  }
  state_.built_at.store(contents.built_at,
                        std::memory_order_relaxed);  // Published with the filter.
  state_.offset.store(offset, std::memory_order_release);
  state_.version.fetch_add(1);  // Before the old filter is emptied.
  current_ = std::move(contents);
}

void KeyFilter::Install(Draft draft, uint64_t keys, Index at) {
  MutexLock lock(mu_);
  next_ = {};
  InstallLocked({std::move(draft), keys, at});
}

void KeyFilter::Serve(bool serve) {
  MutexLock lock(mu_);
  serve_ = serve;
  InstallLocked(current_);
}

void KeyFilter::BeginRebuild(Draft draft, uint64_t keys, Index at) {
  MutexLock lock(mu_);
  next_ = {std::move(draft), keys, at};
}

bool KeyFilter::EndRebuild(const Draft& draft, bool complete) {
  MutexLock lock(mu_);
  if (next_.filter != draft) return false;
  Contents rebuilt = std::exchange(next_, {});
  if (complete) InstallLocked(std::move(rebuilt));
  return complete;
}

bool KeyFilter::NeedsRebuild(uint64_t live_keys, bool being_written) const {
  const uint64_t fewest_bits = being_written ? kFewestBitsPerKey : kFewestBitsPerKeyAtRest;
  MutexLock lock(mu_);
  return current_.filter == nullptr ||
         std::max(current_.keys, live_keys) * fewest_bits > current_.filter->bits() ||
         current_.keys > live_keys + live_keys / 8;
}

KeyFilter::Contents KeyFilter::contents() const {
  MutexLock lock(mu_);
  return current_;
}

}  // namespace qs::internal
