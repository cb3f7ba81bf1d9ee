#include "lib/rpc/server/dispatcher.h"

#include <algorithm>
#include <utility>

#include "lib/rpc/server/methods.h"

namespace qs::internal {
namespace {

Coroutine RefuseUnknown() {
  co_return absl::UnimplementedError("this server has no such method; it may be too old");
}

}  // namespace

Dispatcher::Dispatcher(ServerParts& server, grpc::AsyncGenericService& service,
                       std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : server_(server),
      service_(service),
      loop_(std::make_shared<EventLoop>(std::move(queue))),
      counters_(Methods().size() + 1) {}

void Dispatcher::BeginAccepting() {
  // gRPC holds back the calls that arrive together beyond so many.
  constexpr int kCallsAwaited = 16;
  accepting_ = true;
  loop_->Post([this] {
    for (int i = 0; i < kCallsAwaited; ++i) Accept();
  });
}

void Dispatcher::Accept() {
  const auto call = calls_.insert(calls_.end(), std::make_shared<Call>(server_, loop_, sweeper_));
  (*call)->Accept(service_, [this, call](bool arrived) {
    if (!arrived) return Remove(call);
    Accept();
    Dispatch(call);
  });
}

void Dispatcher::Dispatch(Calls::iterator call) {
  const std::span<const Method> methods = Methods();
  const std::string_view path = (*call)->context().method();
  const auto method = std::ranges::find(methods, path, &Method::path);
  const bool known = method != methods.end();
  (*call)->Start(known ? Serve(**call, *method) : RefuseUnknown(),
                 known ? method->lane : Lane::kStatus, counters_[method - methods.begin()],
                 [this, call] { Remove(call); });
}

// An awaited call is replaced when it arrives, so the list is empty only after a shutdown.
void Dispatcher::Remove(Calls::iterator call) {
  calls_.erase(call);
  if (calls_.empty()) drained_.Open();
}

void Dispatcher::NoteShutdown() {
  loop_->Post([this] {
    for (const std::shared_ptr<Call>& call : calls_) call->NoteShutdown();
  });
}

void Dispatcher::Stop() {
  if (accepting_) drained_.Wait(Deadline::Never());
  loop_->Stop();
}

void Dispatcher::AddTo(std::vector<MethodStats>& stats) const {
  for (size_t i = 0; i < stats.size(); ++i) counters_[i].AddTo(stats[i]);
}

}  // namespace qs::internal
