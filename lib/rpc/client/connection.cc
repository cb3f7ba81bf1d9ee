#include "lib/rpc/client/connection.h"

#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <grpcpp/version_info.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "lib/rpc/tls.h"
#include "lib/util/address.h"
#include "lib/util/latch.h"
#include "lib/util/thread.h"
#include "qs/types.h"

namespace qs::internal {
namespace {

grpc::ChannelArguments Arguments(const TlsOptions& tls) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);  // It would divert even loopback calls.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 2000);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);  // In fact, the connect timeout.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 5000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!tls.server_name.empty()) arguments.SetSslTargetNameOverride(tls.server_name);
  return arguments;
}

std::string Target(const Address& address) {
  if (!address.is_unix()) return "dns:///" + address.ToString();
  return "unix:" + absl::StrReplaceAll(address.path, {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}});
}

void KeepGrpcQuiet() {
  // A packaged Abseil aborts when it suspects a lock-order inversion, even in release builds.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#if GRPC_CPP_VERSION_MINOR < 65  // Later ones write to Abseil's log, which is the host's to set.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): gRPC reads the environment too.
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
#endif
}

const Latch& FirstConnection() {
  static const auto* const opened = new Latch;
  return *opened;
}

// The thread also answers pings on connections that no caller is reading.
void ServeSharedQueue() {
  // All the threads that poll take turns at all the sockets of the process. In one that only
  // serves, this thread would add a change of thread to the server's calls.
  FirstConnection().Wait(Deadline::Never());
  void* tag = nullptr;
  for (bool ok = false; SharedQueue().Next(&tag, &ok);) {
    (*std::unique_ptr<Completion>(static_cast<Completion*>(tag)))(ok);
  }
}

}  // namespace

absl::Status StartGrpc() {
  static Mutex mu;
  static bool started = false;
  MutexLock lock(mu);
  if (started) return absl::OkStatus();
  // gRPC starts a pool with a thread for each core, within these bounds, and a few more. It aborts
  // without one of them, or never does that thread's work.
  const auto pool = static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 4U, 32U));
  QS_RETURN_IF_ERROR(CheckSpareThreads(pool + 8));
  KeepGrpcQuiet();
  SharedQueue();
  // gRPC keeps that pool only while a channel or server exists. This channel never connects.
  [[maybe_unused]] static const auto* const keeper =
      new auto(grpc::CreateChannel("unix:/dev/null", grpc::InsecureChannelCredentials()));
  QS_RETURN_IF_ERROR(StartDetachedThread("qs-grpc", ServeSharedQueue));
  started = true;
  return absl::OkStatus();
}

grpc::CompletionQueue& SharedQueue() {
  static auto* const queue = new grpc::CompletionQueue;
  return *queue;
}

void ShutDownAndDrain(grpc::CompletionQueue& queue) {
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
}

gpr_timespec ToGrpc(Deadline deadline) {
  return gpr_time_add(
      gpr_now(GPR_CLOCK_MONOTONIC),
      gpr_time_from_nanos(absl::ToInt64Nanoseconds(deadline.remaining()), GPR_TIMESPAN));
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& address,
                                                             const Security& security,
                                                             const std::string& database) {
  QS_RETURN_IF_ERROR(ValidateDatabaseName(database));
  QS_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  if (!parsed.is_unix() && parsed.port == 0) {
    return absl::InvalidArgumentError(fmt::format("cannot connect to port 0 in {}", address));
  }
  auto connection = std::make_shared<Connection>();
  QS_ASSIGN_OR_RETURN(connection->tokens_, TokenFile::OpenToSend(parsed, security));
  QS_RETURN_IF_ERROR(StartGrpc());
  FirstConnection().Open();
  QS_ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(security.tls));
  connection->channel_ =
      grpc::CreateCustomChannel(Target(parsed), credentials, Arguments(security.tls));
  connection->database_ = database;
  return connection;
}

bool Connection::HurryReconnect() {
  if (channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_TRANSIENT_FAILURE) return false;
  {
    MutexLock lock(mu_);
    if (!hurry_at_.passed()) return false;
    hurry_at_ = Deadline::After(absl::Milliseconds(20));
  }
  grpc::experimental::ChannelResetConnectionBackoff(channel_.get());
  return true;
}

void Connection::Connect(Deadline deadline) {
  constexpr absl::Duration kSlice = absl::Milliseconds(50);
  // A channel reports its last failure until a new attempt succeeds. The loop below would take that
  // for the new attempt's outcome, so the attempt is first given a moment.
  if (HurryReconnect()) {
    channel_->WaitForConnected(ToGrpc(std::min(deadline, Deadline::After(kSlice))));
  }
  while (!closed_ && !deadline.passed()) {
    const grpc_connectivity_state state = channel_->GetState(/*try_to_connect=*/true);
    if (state != GRPC_CHANNEL_IDLE && state != GRPC_CHANNEL_CONNECTING) return;
    channel_->WaitForStateChange(state, ToGrpc(std::min(deadline, Deadline::After(kSlice))));
  }
}

void Connection::Close() {
  MutexLock lock(mu_);
  closed_ = true;
  for (grpc::ClientContext* call : calls_) call->TryCancel();
}

CallContext::CallContext(std::shared_ptr<Connection> connection, std::optional<Deadline> deadline)
    : connection_(std::move(connection)), token_(connection_->token()) {
  if (deadline) context_.set_deadline(ToGrpc(*deadline));
  if (connection_->database_ != kDefaultDatabase) {
    context_.AddMetadata("qs-database", connection_->database_);
  }
  if (token_) context_.AddMetadata("authorization", "Bearer " + *token_);
  MutexLock lock(connection_->mu_);
  connection_->calls_.insert(&context_);
  if (connection_->closed_) context_.TryCancel();
}

CallContext::~CallContext() {
  MutexLock lock(connection_->mu_);
  connection_->calls_.erase(&context_);
}

absl::Status CallContext::Translate(const grpc::Status& status) const {
  if (status.ok()) return absl::OkStatus();
  if (connection_->closed_) return ClosedError();
  // Cancelled is kept for the caller's own Close; from a server it means that it is going away.
  if (status.error_code() == grpc::CANCELLED) {
    return absl::UnavailableError("the server ended the call: " + status.error_message());
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace qs::internal
