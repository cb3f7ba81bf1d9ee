// Says when a watched server stops answering, and when it answers again.
#pragma once

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "cli/target.h"
#include "util/io.h"
#include "util/status.h"

namespace qs::program {

// A watcher times out alike on a quiet server and on a dead or frozen one, so during a silence this
// asks.
class OutageReporter {
 public:
  OutageReporter(Reader& server, const Target& target) : server_(server), target_(target) {}

  void OnProgress() {
    heard_ = absl::Now();
    if (std::exchange(lost_, false)) Note("qs: resumed the watch on " + target_.server);
  }

  void OnSilence() {
    constexpr absl::Duration kInterval = absl::Seconds(1);
    constexpr absl::Duration kPatience = absl::Seconds(2);
    if (absl::Now() - heard_ < kInterval) return;
    const absl::Status answer = server_.WaitFor(0, std::min(kPatience, target_.timeout));
    if (!absl::IsDeadlineExceeded(answer)) {
      OnProgress();
    } else if (!std::exchange(lost_, true)) {
      Note(fmt::format("qs: lost the server {}, and will keep trying: {}", target_.server,
                       Message(answer)));
    }
  }

  // How long the server has been lost; zero while it answers.
  absl::Duration outage() const { return lost_ ? absl::Now() - heard_ : absl::ZeroDuration(); }

 private:
  Reader& server_;
  const Target& target_;
  absl::Time heard_ = absl::Now();
  bool lost_ = false;
};

}  // namespace qs::program
