#include "lib/rpc/client/parent_notifier.h"

#include "lib/rpc/client/generation_calls.h"

namespace qs::internal {
namespace {

constexpr absl::Duration kAttemptTime = absl::Seconds(1);
constexpr absl::Duration kKeepTryingFor = absl::Hours(24);

// Even a refused credential is worth another try, since token files are read again.
bool IsRetryable(const absl::Status& status) {
  return !absl::IsUnimplemented(status) && !absl::IsInvalidArgument(status);
}

bool IsRefusedCredential(const absl::Status& status) {
  return absl::IsPermissionDenied(status) || absl::IsUnauthenticated(status);
}

// The news has been delivered if the peer is deposed, has reached this generation, or holds another
// database.
absl::Status CheckHeard(const absl::StatusOr<v1::Generation>& reply, const Lineage& lineage) {
  QS_RETURN_IF_ERROR(reply.status());
  if (reply->deposed_by() != 0 || reply->number() >= lineage.generation() ||
      reply->database() != lineage.database) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      "it is not a root, and could not pass the news on; stop the old root, or write once through "
      "a client that has the addresses of both roots");
}

}  // namespace

void ParentNotifier::Begin(Security served, const std::string& database) {
  // Nodes that trust an authority for their clients usually have their own certificates from it.
  if (served.tls.ca_file.empty()) served.tls.ca_file = served.tls.client_ca_file;
  served.tls.client_ca_file.clear();
  served.tls.writers.clear();
  {
    MutexLock lock(mu_);
    if (security_.token_file.empty() && security_.tls.cert_file.empty()) {
      if (served.tls.ca_file.empty()) served.tls = security_.tls;
      served.insecure |= security_.insecure;
      security_ = std::move(served);
    }
    if (!database_) database_ = database;
  }
  if (core_.role() == Role::kRoot && Parent()) job_.Request();
}

std::optional<Endpoint> ParentNotifier::Parent() const {
  const auto database = core_.db().Current();
  return database.ok() ? RecallParent((*database)->directory()) : std::nullopt;
}

void ParentNotifier::NotifyNow() {
  if (Notify()) job_.Request();
}

uint64_t ParentNotifier::Relay(const v1::Generation& news) {
  const std::optional<Endpoint> parent = Parent();
  // Remembered parents can form a loop, which ends when the news comes back to a relaying node.
  if (!parent || relaying_.exchange(true)) return 0;
  MutexLock lock(mu_);
  const absl::StatusOr<v1::Generation> reply = Tell(*parent, news, kAttemptTime * 3 / 4);
  relaying_ = false;
  return reply.ok() ? reply->deposed_by() : 0;
}

absl::StatusOr<v1::Generation> ParentNotifier::Tell(const Endpoint& parent,
                                                    const v1::Generation& news,
                                                    absl::Duration timeout) {
  QS_ASSIGN_OR_RETURN(const auto connection,
                      Connection::Open(parent.address, SecurityFor(parent, security_),
                                       database_.value_or(std::string(kDefaultDatabase))));
  return ExchangeGeneration(connection, news, Deadline::After(timeout));
}

bool ParentNotifier::Notify() {
  MutexLock lock(mu_);
  if (finished_ || !next_attempt_.passed()) return !finished_;
  const auto database = core_.db().Current();
  const std::optional<Endpoint> parent = database.ok() ? Parent() : std::nullopt;
  finished_ = !parent || core_.options().read_only;
  if (!parent || finished_) return false;

  const std::shared_ptr<const Lineage> lineage = (*database)->lineage();
  const absl::Status status =
      CheckHeard(Tell(*parent, GenerationOf(*lineage), kAttemptTime), *lineage);
  const std::string news =
      fmt::format("the former parent {} of generation {}", parent->address, lineage->generation());
  // The first failure is logged, and so is an outage that turns into a refusal.
  const bool needs_operator = IsRefusedCredential(status) || absl::IsFailedPrecondition(status);
  const bool worth_warning = !give_up_at_ || (needs_operator && warned_of_ != status.code());
  const Deadline give_up_at = give_up_at_.value_or(Deadline::After(kKeepTryingFor));
  give_up_at_ = give_up_at;
  finished_ = status.ok() || !IsRetryable(status) || give_up_at.passed();
  if (status.ok()) {
    ForgetParent((*database)->directory());
    core_.Log(LogLevel::kInfo, "told " + news);
  } else if (worth_warning || finished_) {
    warned_of_ = status.code();
    const char* const advice =
        IsRefusedCredential(status)
            ? "; let this node's credential for its upstreams write there, or stop the old root"
            : "";
    core_.Log(LogLevel::kWarning,
              fmt::format("cannot tell {}, and {}; the old root may still take writes: {}{}", news,
                          finished_ ? "gives up" : "keeps trying", Message(status), advice));
  }
  next_attempt_ = Deadline::After(backoff_.Next());
  return !finished_;
}

}  // namespace qs::internal
