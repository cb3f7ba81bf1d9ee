#include "lib/rpc/parent_notifier.h"

#include <algorithm>

#include "lib/rpc/generation_calls.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kAttemptTime = absl::Seconds(1);
constexpr absl::Duration kLongestPause = absl::Seconds(4);
constexpr absl::Duration kKeepTryingFor = absl::Hours(24);

bool MayPass(const absl::Status& status) {
  return !absl::IsPermissionDenied(status) && !absl::IsUnauthenticated(status) &&
         !absl::IsUnimplemented(status) && !absl::IsInvalidArgument(status);
}

}  // namespace

void ParentNotifier::Begin(Security served, const std::string& database) {
  // Nodes that trust an authority for their clients usually have their own certificates from it.
  if (served.tls.ca_file.empty()) served.tls.ca_file = served.tls.client_ca_file;
  served.tls.client_ca_file.clear();
  served.tls.writers.clear();
  {
    MutexLock lock(mu_);
    if (served.tls.ca_file.empty()) served.tls = credentials_.front().tls;
    credentials_.resize(1);
    credentials_.push_back(std::move(served));
    if (!database_) database_ = database;
  }
  const auto data = core_.database();
  if (core_.role() == Role::kRoot && data.ok() && RecallParent((*data)->directory())) {
    job_.Request();
  }
}

void ParentNotifier::NotifyNow() {
  if (Notify()) job_.Request();
}

absl::Status ParentNotifier::Tell(const Endpoint& parent, const Lineage& lineage) {
  absl::Status status;
  for (const Security& security : credentials_) {
    const auto connection = Connection::Open(parent.address, SecurityFor(parent, security),
                                             database_.value_or(std::string(kDefaultDatabase)));
    absl::Status outcome = connection.status();
    if (outcome.ok()) {
      outcome =
          ExchangeGeneration(*connection, GenerationOf(lineage), Deadline::After(kAttemptTime))
              .status();
    }
    if (outcome.ok() || absl::IsDeadlineExceeded(outcome)) return outcome;
    if (status.ok() || !MayPass(status)) status = outcome;
  }
  return status;
}

bool ParentNotifier::Notify() {
  MutexLock lock(mu_);
  if (finished_ || !next_attempt_.passed()) return !finished_;
  const auto database = core_.database();
  const std::optional<Endpoint> parent =
      database.ok() ? RecallParent((*database)->directory()) : std::nullopt;
  finished_ = !parent || core_.options().read_only;
  if (!parent || finished_) return false;

  const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
  const absl::Status status = Tell(*parent, *lineage);
  const std::string news =
      fmt::format("the former parent {} of generation {}", parent->address, lineage->generation());
  const bool first = !last_attempt_;
  const Deadline last_attempt = last_attempt_.value_or(Deadline::After(kKeepTryingFor));
  last_attempt_ = last_attempt;
  finished_ = status.ok() || !MayPass(status) || last_attempt.passed();
  if (status.ok()) {
    ForgetParent((*database)->directory());
    core_.Log(LogLevel::kInfo, "told " + news);
  } else if (first || finished_) {
    core_.Log(LogLevel::kWarning,
              fmt::format("cannot tell {}, and {}; if it is a root, it may still take writes: {}",
                          news, finished_ ? "gives up" : "keeps trying", Message(status)));
  }
  next_attempt_ = Deadline::After(pause_);
  pause_ = std::min(2 * pause_, kLongestPause);
  return !finished_;
}

}  // namespace qs::internal
