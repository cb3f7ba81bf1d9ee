#include "lib/api/live_version.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "lib/util/process.h"

namespace qs::internal {
namespace {

struct Spares {
  static Spares& Instance() {
    static auto* const spares = new Spares;
    return *spares;
  }

  Mutex mu;
  std::vector<LiveVersion*> versions ABSL_GUARDED_BY(mu);
};

}  // namespace

LiveVersion& LiveVersion::New(std::shared_ptr<const void> object, Index index) {
  Spares& spares = Spares::Instance();
  MutexLock lock(spares.mu);
  if (spares.versions.empty()) spares.versions.push_back(new LiveVersion);
  LiveVersion& version = *spares.versions.back();
  spares.versions.pop_back();
  version.object_ = std::move(object);
  version.index_ = index;
  return version;
}

void LiveVersion::Retire(Task unused) {
  MutexLock lock(mu_);
  unused_ = std::move(unused);
  retired_ = true;
}

bool LiveVersion::DestroyIfUnused() {
  std::shared_ptr<const void> object;
  MutexLock lock(mu_);
  if (!Unused()) return false;
  object = Recycle();
  return true;
}

void LiveVersion::Abandon() {
  std::shared_ptr<const void> object;
  MutexLock lock(mu_);
  unused_ = nullptr;
  retired_ = true;
  if (Unused()) object = Recycle();
}

void LiveVersion::OnReleased() {
  if (Abandoned() || !Unused()) return;
  std::shared_ptr<const void> object;
  MutexLock lock(mu_);
  // The version may have been reused since this reader let go of it.
  if (!retired_ || !Unused()) return;
  if (unused_) {
    unused_();
  } else {
    object = Recycle();
  }
}

bool LiveVersion::Unused() const {
  return std::ranges::all_of(stripes_, [](const Stripe& stripe) { return stripe.readers == 0; });
}

std::shared_ptr<const void> LiveVersion::Recycle() {
  retired_ = false;
  unused_ = nullptr;
  std::shared_ptr<const void> object = std::move(object_);
  Spares& spares = Spares::Instance();
  MutexLock lock(spares.mu);
  spares.versions.push_back(this);
  return object;
}

}  // namespace qs::internal
