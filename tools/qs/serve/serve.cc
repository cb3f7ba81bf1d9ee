#include "serve/serve.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "serve/credentials.h"
#include "serve/directory_wait.h"
#include "serve/nodes.h"
#include "serve/serve_cache.h"
#include "serve/serve_nodes.h"
#include "util/io.h"
#include "util/log.h"
#include "util/status.h"

namespace qs::program {
namespace {

void RaiseFileLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// Notified by the first SIGTERM or SIGINT. The second ends the process.
absl::Notification& WatchSignals() {
  (void)std::signal(SIGPIPE, SIG_IGN);
  (void)std::signal(SIGXFSZ, SIG_IGN);  // A write past a limit on file sizes then only fails.
  // Operators send SIGHUP to have tokens and certificates reloaded, which qs does by itself.
  (void)std::signal(SIGHUP, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // Later threads inherit this.
  static auto* const stop = new absl::Notification;
  std::thread([signals] {
    int received = 0;
    sigwait(&signals, &received);
    stop->Notify();
    sigwait(&signals, &received);
    Log(LogLevel::kWarning, "second signal: exiting at once");
    std::_Exit(kErrorExit);
  }).detach();
  return *stop;
}

}  // namespace

Outcome RunServe(const ServeArgs& args) {
  // By default glibc keeps up to eight heaps for each core. Memory that a cache frees in one heap
  // cannot be reused by threads on another, so the process would grow far beyond its budget.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started.
  mallopt(M_ARENA_MAX, static_cast<int>(std::max(1U, std::thread::hardware_concurrency() / 2)));
  if (args.list_settings) {
    QS_RETURN_IF_ERROR(Print(SettingsReference()));
    return Exit::kSuccess;
  }
  QS_ASSIGN_OR_RETURN(const ResolvedSettings resolved,
                      ResolveSettings(args.flags, args.config_file));
  SetLogLevel(resolved.process.log_level);
  for (const std::string& warning : resolved.warnings) Log(LogLevel::kWarning, warning);
  for (const auto& [name, settings] : resolved.databases) {
    const absl::Status exists = Within("database " + name, CheckRootExists(name, settings));
    // --check often runs on a machine that lacks the data, so there this is only a warning.
    if (!args.check) QS_RETURN_IF_ERROR(exists);
    if (!exists.ok()) Log(LogLevel::kWarning, Message(exists));
  }
  if (args.check) {
    QS_RETURN_IF_ERROR(Check(resolved));
    QS_RETURN_IF_ERROR(CertificateExpiries(resolved).Check());
    LogTokenWarnings(resolved, "");
    QS_RETURN_IF_ERROR(Print(resolved.yaml));
    return Exit::kSuccess;
  }

  const absl::Notification& stop = WatchSignals();
  RaiseFileLimit();
  QS_RETURN_IF_ERROR(Check(resolved));
  // An expired certificate does not prevent the start, since not every listener needs it, and a
  // renewed one is picked up without a restart.
  if (const absl::Status valid = CertificateExpiries(resolved).Check(); !valid.ok()) {
    Log(LogLevel::kError, Message(valid));
  }
  // The gRPC server logs the warnings about its own token file, so those are left out here.
  LogTokenWarnings(resolved, resolved.is_cache ? "" : resolved.process.token_file);
  QS_RETURN_IF_ERROR(AwaitDirectories(resolved, stop));
  if (resolved.is_cache) {
    QS_RETURN_IF_ERROR(ServeCache(resolved, stop));
  } else if (!stop.HasBeenNotified()) {
    QS_RETURN_IF_ERROR(ServeNodes(resolved, stop));
  }
  Log(LogLevel::kInfo, "stopped");
  return Exit::kSuccess;
}

}  // namespace qs::program
