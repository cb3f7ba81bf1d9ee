#include "lib/replication/stream_pump.h"

#include <algorithm>
#include <utility>

#include "lib/storage/format.h"
#include "lib/util/status.h"

namespace qs::internal {
namespace {

v1::FollowRequest WithFormat(v1::FollowRequest request) {
  request.set_format(kNewestFormat);
  return request;
}

}  // namespace

StreamPump::StreamPump(Core& core, Link& link, const v1::FollowRequest& request, Options options)
    : core_(core),
      options_(std::move(options)),
      applier_(core, request.snapshot()),
      stream_(link.Follow(WithFormat(request))) {}

absl::Status StreamPump::RunUntil(absl::FunctionRef<bool()> done) {
  do {
    QS_RETURN_IF_ERROR(Receive());
    QS_RETURN_IF_ERROR(Apply());
  } while (!done());
  return absl::OkStatus();
}

absl::Status StreamPump::Receive() {
  const Deadline silent_at = Deadline::After(options_.silence_timeout);
  for (bool last_try = false; !last_try;) {
    if (core_.closed()) return ClosedError();
    // One more read follows the timeout, since it may be this process that was frozen.
    last_try = silent_at.passed();
    const absl::StatusOr<bool> arrived = stream_->Read(
        frame_, last_try ? Deadline::After(absl::Milliseconds(20))
                         : std::min(silent_at, Deadline::After(options_.poll_period)));
    // As the end of a Follow call, this code has only one meaning; see replication.proto.
    if (absl::IsOutOfRange(arrived.status())) {
      return RequireSnapshot(Resync::kLogTrimmed, arrived.status());
    }
    if (!arrived.ok() || *arrived) return arrived.status();
  }
  return absl::UnavailableError(fmt::format("the upstream was silent for {}",
                                            absl::FormatDuration(options_.silence_timeout)));
}

absl::Status StreamPump::Apply(const ClockReading& upstream_clock) {
  absl::Status status = applier_.Accept(frame_, upstream_clock);
  if (applier_.diverged()) return RequireSnapshot(Resync::kDiverged, status);
  if (status.ok() && frame_.has_end() && !options_.upstream.empty()) {
    core_.Log(LogLevel::kInfo, fmt::format("loaded a snapshot at index {} from {}", core_.index(),
                                           options_.upstream));
  }
  return status;
}

absl::Status StreamPump::RequireSnapshot(Resync cause, const absl::Status& why) {
  resync_ = cause;
  return absl::OutOfRangeError(why.message());
}

}  // namespace qs::internal
